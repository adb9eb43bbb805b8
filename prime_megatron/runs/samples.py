"""Sampled groups with each token's credit: `samples/step_000010.jsonl`, one group a line."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prime_megatron.errors import writing
from prime_megatron.support.files import replacing

SAMPLES_FOLDER = "samples"


@dataclass(frozen=True)
class SampledStep:
    """One reasoning step as the step PRM saw it. `end` is the index of its last token."""

    end: int
    score: float
    weight: float


@dataclass(frozen=True)
class SampledReply:
    """An environment's message, which follows the token with the index `after` and is not among the pieces."""

    after: int
    text: str


@dataclass(frozen=True)
class SampledTurnReward:
    """The reward that an environment gave to the turn whose last token has the index `end`."""

    end: int
    reward: float


@dataclass(frozen=True)
class SampledResponse:
    """A response with its credit. `pieces` has each token's text, and each kind of credit a value for each token."""

    pieces: list[str]
    acc: float | None
    score: float
    truncated: bool
    advantages: list[float]
    process_rewards: list[float] | None = None
    steps: list[SampledStep] | None = None
    components: dict[str, float] | None = None
    replies: Sequence[SampledReply] = ()
    credit: Mapping[str, list[float]] = field(default_factory=dict)
    """The advantages that each source in the `credit` section gave, before its weight."""
    turn_rewards: Sequence[SampledTurnReward] = ()

    def __post_init__(self) -> None:
        for values in (self.advantages, self.process_rewards, *self.credit.values()):
            if values is not None and len(values) != len(self.pieces):
                raise ValueError(f"A response of {len(self.pieces)} tokens has {len(values)} per-token values.")


@dataclass(frozen=True)
class SampledGroup:
    """A prompt and its responses."""

    prompt: str
    data_source: str
    ground_truth: str
    responses: list[SampledResponse]


def save_samples(run_dir: Path, step: int, groups: Sequence[SampledGroup]) -> None:
    """Write a step's groups. The file appears only when it is whole, since a report may read a live run."""
    path = run_dir / SAMPLES_FOLDER / f"step_{step:06d}.jsonl"
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as partial, partial.open("w", encoding="ascii") as file:
            for group in groups:
                row = vars(group) | {"responses": [_encode(response) for response in group.responses]}
                file.write(json.dumps(row, allow_nan=False, separators=(",", ":")) + "\n")


def sample_files(run_dir: Path) -> dict[int, Path]:
    """The saved steps' files, in order of step."""
    matches = ((re.fullmatch(r"step_([0-9]+)\.jsonl", p.name), p) for p in (run_dir / SAMPLES_FOLDER).glob("step_*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def drop_samples_after(run_dir: Path, step: int) -> None:
    for saved_step, path in sample_files(run_dir).items():
        if saved_step > step:
            with writing(path):
                path.unlink()


def read_samples(path: Path) -> Iterator[dict[str, Any]]:
    """A file's groups as JSON objects, in which a non-finite number is None."""
    with path.open("rb") as file:
        for line in file:
            yield json.loads(line)


def _encode(response: SampledResponse) -> dict[str, Any]:
    rewards, steps = response.process_rewards, response.steps
    turn_rewards = [{"end": each.end, "reward": _short(each.reward)} for each in response.turn_rewards]
    return {
        "pieces": response.pieces,
        "acc": None if response.acc is None else _short(response.acc),
        "score": _short(response.score),
        **({"components": response.components} if response.components else {}),
        **({"replies": list(map(vars, response.replies))} if response.replies else {}),
        **({"turn_rewards": turn_rewards} if turn_rewards else {}),
        "truncated": bool(response.truncated),
        "advantages": [_short(value) for value in response.advantages],
        "process_rewards": None if rewards is None else [_short(value) for value in rewards],
        **(
            {"credit": {name: list(map(_short, values)) for name, values in response.credit.items()}}
            if response.credit
            else {}
        ),
        "steps": None
        if steps is None
        else [{"end": int(step.end), "score": _short(step.score), "weight": _short(step.weight)} for step in steps],
    }


def _short(value: float) -> float | None:
    """Round to four significant digits, which are all that a reader needs and take a third of the room."""
    return float(f"{value:.4g}") if math.isfinite(value) else None
