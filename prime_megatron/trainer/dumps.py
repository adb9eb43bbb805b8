"""A step's or an evaluation's groups as rows for `tracking.dump_rollouts`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from prime_megatron.data.batch import StepRewards
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.tool_calls import TAGS
from prime_megatron.rollout.engines.interface import Response
from prime_megatron.rollout.groups import Group
from prime_megatron.runs.rollouts import open_dump

GROUPS_AT_A_TIME = 32


def dump_groups(
    run_dir: Path,
    kind: str,
    step: int,
    tokenizer: Tokenizer,
    groups: Sequence[Group],
    kept: Sequence[Group] = (),
    steps: StepRewards | None = None,
    with_turns: bool = False,
) -> None:
    """`kept` are the groups that were trained on, and `steps` their scores. An evaluation has neither."""
    first_rows = {group.position: index * len(group.outcome.grades) for index, group in enumerate(kept)}

    def rows(group: Group) -> Iterator[dict]:
        prompt, first = group.prompt, first_rows.get(group.position)
        for sample, (response, grade) in enumerate(zip(group.responses(), group.outcome.grades, strict=True)):
            scores = _step_scores(steps, first + sample) if steps and first is not None else None
            yield vars(grade) | {
                "step": step,
                "row": prompt.row,
                "position": group.position,
                "sample": sample,
                "data_source": prompt.data_source,
                "extra_info": prompt.extra_info,
                "prompt": prompt.text,
                "response": tokenizer.decode(response.token_ids),
                "tokens": len(response.token_ids),
                "truncated": response.truncated,
                "step_scores": scores,
                "filter": group.verdict if kept else None,
                "kept": first is not None,
                **turn_columns(response, tokenizer, with_turns),
            }

    with open_dump(run_dir, "train" if kept else "val", step, kind) as add:
        for start in range(0, len(groups), GROUPS_AT_A_TIME):
            add([row for group in groups[start : start + GROUPS_AT_A_TIME] for row in rows(group)])


def _step_scores(steps: StepRewards, row: int) -> list[float | None]:
    """One for each of the response's steps: None for a step that the PRM could not read."""
    count = len(steps.steps[row].ends)
    pairs = zip(steps.scores[row, :count].tolist(), steps.mask[row, :count].tolist(), strict=True)
    return [score if was_read else None for score, was_read in pairs]


def turn_columns(response: Response, tokenizer: Tokenizer, has_environment: bool) -> dict[str, list[str]]:
    if not has_environment:
        return {}
    replies, turns = zip(*response.transcript.turns(), strict=True)
    return {
        "turns": [tokenizer.decode(ids, TAGS) for ids in turns],
        "replies": list(map(tokenizer.decode, replies[1:])),
    }
