"""A step's or an evaluation's groups as rows for `tracking.dump_rollouts`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from prime_megatron.data.batch import StepRewards
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.tool_calls import TAGS
from prime_megatron.rollout.engines.interface import Response
from prime_megatron.rollout.groups import Group
from prime_megatron.runs.rollouts import open_dump

GROUPS_AT_A_TIME = 32
_NO_CREDIT = {"advantages": None, "process_rewards": None, "credit": None}


@dataclass(frozen=True)
class TokenCredit:
    """What the step's batch was trained on. Each tensor has a value for every one of the model's own tokens."""

    offsets: Tensor
    """Where each row's tokens begin, and where the last row's end."""
    advantages: Tensor
    process_rewards: Tensor | None
    sources: Mapping[str, Tensor]
    """The advantages of each source in the `credit` section, before its weight."""

    def columns(self, row: int) -> dict[str, object]:
        tokens = slice(*self.offsets[row : row + 2].tolist())
        return {
            "advantages": self.advantages[tokens].tolist(),
            "process_rewards": None if self.process_rewards is None else self.process_rewards[tokens].tolist(),
            "credit": {name: values[tokens].tolist() for name, values in self.sources.items()},
        }


def dump_groups(
    run_dir: Path,
    kind: str,
    step: int,
    tokenizer: Tokenizer,
    groups: Sequence[Group],
    kept: Sequence[Group] = (),
    steps: StepRewards | None = None,
    with_turns: bool = False,
    credit: TokenCredit | None = None,
) -> None:
    """Write a row for each response. `steps` and `credit` are of the `kept` groups, which an evaluation has none of."""
    first_rows = {group.position: index * len(group.grades) for index, group in enumerate(kept)}

    def rows(group: Group) -> Iterator[dict]:
        prompt, first = group.prompt, first_rows.get(group.position)
        for sample, (response, grade) in enumerate(zip(group.responses(), group.grades, strict=True)):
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
                **_token_columns(response),
                **(credit.columns(first + sample) if credit and first is not None else _NO_CREDIT),
                **turn_columns(response, tokenizer, with_turns),
            }

    with open_dump(run_dir, "train" if kept else "val", step, kind, list(credit.sources) if credit else []) as add:
        for start in range(0, len(groups), GROUPS_AT_A_TIME):
            add([row for group in groups[start : start + GROUPS_AT_A_TIME] for row in rows(group)])


def _token_columns(response: Response) -> dict[str, list]:
    """The ids of the model's own tokens, without an environment's replies, and the engine's log-probs of them."""
    is_own = response.transcript.is_own
    return {
        "token_ids": np.asarray(response.token_ids)[is_own].tolist(),
        "log_probs": np.asarray(response.log_probs)[is_own].tolist(),
    }


def _step_scores(steps: StepRewards, row: int) -> list[float | None]:
    """Return a score for each of the response's steps, or None for a step that the PRM could not read."""
    count = len(steps.steps[row].ends)
    pairs = zip(steps.scores[row, :count].tolist(), steps.mask[row, :count].tolist(), strict=True)
    return [score if was_read else None for score, was_read in pairs]


def turn_columns(response: Response, tokenizer: Tokenizer, has_environment: bool) -> dict[str, list]:
    if not has_environment:
        return {}
    replies, turns = zip(*response.transcript.turns(), strict=True)
    rewards = dict(response.turns.rewards)
    return {
        "turns": [tokenizer.decode(ids, TAGS) for ids in turns],
        "replies": list(map(tokenizer.decode, replies[1:])),
        "turn_rewards": [rewards.get(number) for number in range(len(turns))],
    }
