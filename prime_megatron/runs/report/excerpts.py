"""As much of a run's saved samples as fits in the page."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from prime_megatron.runs.report.encoding import to_json
from prime_megatron.runs.samples import read_samples, sample_files

T = TypeVar("T")

MAX_STEPS = 16
_MIN_STEP_BYTES = 50_000
_NEWEST_SHARE = 0.4  # The latest samples are the ones that get read, so they are the last to be cut.
_MAX_REPLY_CHARACTERS = 4000
_MIN_TOKEN_BYTES = 7  # `"",0.0,`


class _Limits(NamedTuple):
    groups: int
    responses: int
    tokens: int
    characters: int  # of a prompt or a ground truth


# Tried in order. A few whole responses tell more than many stumps, so tokens are cut last.
_LADDER = (
    _Limits(64, 64, sys.maxsize, 100_000),
    _Limits(8, 16, sys.maxsize, 20_000),
    _Limits(2, 16, sys.maxsize, 20_000),
    _Limits(2, 8, sys.maxsize, 20_000),
    _Limits(1, 8, sys.maxsize, 20_000),
    _Limits(1, 4, sys.maxsize, 20_000),
    _Limits(1, 4, 8_000, 20_000),
    _Limits(1, 4, 2_000, 8_000),
    _Limits(1, 2, 1_000, 4_000),
    _Limits(1, 2, 200, 1_000),
)


def describe_samples(
    run_dir: Path, budget_bytes: int, onsets: Sequence[int] = ()
) -> tuple[list[dict[str, Any]], list[str]]:
    """Samples from steps spread over the run and from those `onsets` on, and notes on what was left out."""
    paths = sample_files(run_dir)
    chosen = _spread(list(paths), max(2, min(MAX_STEPS, budget_bytes // _MIN_STEP_BYTES)))
    chosen = sorted(
        {*chosen, *(min((at for at in paths if at >= onset), default=max(paths)) for onset in onsets if paths)}
    )
    samples: list[dict[str, Any]] = []
    notes = []
    while chosen:
        share = max(1 / len(chosen), 0 if samples else _NEWEST_SHARE)
        step = chosen.pop()
        try:
            fitted = _fit(paths[step], int(budget_bytes * share))
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            notes.append(f"{paths[step].name} cannot be read ({type(error).__name__}).")
            continue
        if fitted:
            sample, size = fitted
            samples.insert(0, {"step": step, **sample})
            budget_bytes -= size
    if len(samples) < len(paths):
        notes.append(f"Samples of {len(samples)} of the {len(paths):,} saved steps are shown; samples/ has them all.")
    return samples, notes


def _fit(path: Path, budget_bytes: int) -> tuple[dict[str, Any], int] | None:
    """The fullest excerpt of a file within the budget, and its size."""
    groups = list(islice(read_samples(path), _LADDER[0].groups))
    for limits in _LADDER if groups else ():
        kept = [_cut_group(group, limits) for group in groups[: limits.groups]]
        tokens = sum(len(response["pieces"]) for group in kept for response in group["responses"])
        if tokens * _MIN_TOKEN_BYTES > budget_bytes:
            continue
        sample = {"groups": kept, "group_count": len(groups)}
        if (size := len(to_json(sample))) <= budget_bytes:
            return sample, size
    return None


def _cut_group(group: dict[str, Any], limits: _Limits) -> dict[str, Any]:
    """Shorten a group to the limits. Its responses go best first, and always include the best and the worst."""
    ranked = sorted(group["responses"], key=_merit, reverse=True)
    graded = [response["acc"] for response in ranked if response["acc"] is not None]
    return {
        **{key: shorten(str(group[key]), limits.characters) for key in ("prompt", "data_source", "ground_truth")},
        "responses": [_cut_response(response, limits.tokens) for response in _spread(ranked, limits.responses)],
        "response_count": len(ranked),
        "graded_count": len(graded),
        "right_count": sum(acc >= 1 for acc in graded),
    }


def _merit(response: dict[str, Any]) -> tuple[float, float]:
    return response["score"] or 0, sum(filter(None, response["process_rewards"] or ()))


def _cut_response(response: dict[str, Any], limit: int) -> dict[str, Any]:
    """Leave out the middle of a long response: `omitted` tokens from index `cut`. Its answer is at the end."""
    length = len(response["pieces"])
    omitted = max(0, length - limit)
    cut = limit // 2 if omitted else length

    def ends(values: list[Any] | None) -> list[Any] | None:
        return values[:cut] + values[cut + omitted :] if values and omitted else values

    steps = [step | {"number": number} for number, step in enumerate(response["steps"] or [], 1)]
    replies = response.get("replies", [])
    turn_ends = [reply["after"] for reply in replies]
    return {
        **{key: response[key] for key in ("acc", "score", "truncated")},
        **{key: ends(response[key]) for key in ("pieces", "advantages", "process_rewards")},
        "credit": {
            shorten(name, 80): ends(values) for name, values in islice(dict(response.get("credit", {})).items(), 16)
        },
        "steps": [step for step in steps if not cut <= step["end"] < cut + omitted],
        "components": dict(islice(dict(response.get("components", {})).items(), 16)),
        "replies": [
            {"after": reply["after"], "text": shorten(str(reply["text"]), min(limit, _MAX_REPLY_CHARACTERS))}
            for reply in replies
            if not cut <= reply["after"] < cut + omitted
        ],
        "turn_rewards": [
            {"end": turn["end"], "reward": turn["reward"], "number": 1 + bisect_left(turn_ends, turn["end"])}
            for turn in response.get("turn_rewards", [])
            if not cut <= turn["end"] < cut + omitted
        ],
        "turn_count": len(replies) + 1,
        "step_count": len(steps),
        "cut": cut,
        "omitted": omitted,
    }


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def _spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` (2 or more) items, evenly spaced, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(index * (len(items) - 1) / (count - 1))] for index in range(count)]
