"""A group of responses, and the batch and the metrics that a step makes of graded groups."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from prime_megatron.data.batch import Batch
from prime_megatron.data.prompt import Prompt
from prime_megatron.rewards.failures import check_grades
from prime_megatron.rewards.shaping import overlong_penalty
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.engines.interface import Response
from prime_megatron.rollout.prefixes import Prefix
from prime_megatron.rollout.tokens import ResponseArrays
from prime_megatron.settings.algorithm import AlgorithmConfig
from prime_megatron.settings.reward import OverlongBufferConfig

Verdict = Literal["passed", "all_wrong", "all_right", "truncated", "out_of_bounds"]
VERDICTS: tuple[Verdict, ...] = ("passed", "all_wrong", "all_right", "truncated", "out_of_bounds")
_SUMMARY_FIELDS = ("grades", "lengths", "truncated", "replies", "reply_tokens", "environment_failures", "turn_reward")
_TAKEN_NAMES = ("process", "timeouts", "errors", "overlong_penalty")


@dataclass(frozen=True)
class Group:
    """A prompt and its responses, at any stage: not begun, under way, finished or graded."""

    position: int
    """The prompt's position in the stream."""
    prompt: Prompt
    tokens: ResponseArrays | None = None
    """The responses so far. None before the first token, and for a filtered group that nothing will read."""
    verdict: Verdict | None = None
    """Whether the group passed the filter, or why not. None until it is graded, which also sets the fields below."""
    grades: list[Grade] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    """Each response's number of tokens, including the environment's."""
    truncated: list[bool] = field(default_factory=list)
    # Counted over the whole group:
    replies: int = 0
    reply_tokens: int = 0
    environment_failures: int = 0
    turn_reward: float | None = None
    """The sum of the rewards that the environment gave to turns, or None if it gave none."""
    prefix: Prefix | None = None
    """What all responses start with, if they are completions of it."""

    def with_grades(self, responses: Sequence[Response], grades: list[Grade]) -> "Group":
        """Return the group with the grades and the sizes of its finished responses, ready for the filter."""
        replies = [end - start for each in responses for start, end in each.turns.replies]
        rewards = [reward for each in responses for _, reward in each.turns.rewards]
        return replace(
            self,
            grades=grades,
            lengths=[len(each.token_ids) for each in responses],
            truncated=[each.truncated for each in responses],
            replies=len(replies),
            reply_tokens=sum(replies),
            environment_failures=sum(bool(each.turns.failure) for each in responses),
            turn_reward=sum(rewards) if rewards else None,
        )

    def summary(self) -> dict[str, Any]:
        """Return the fields that `with_grades` sets, which every rank learns while the tokens stay where they are."""
        return {name: getattr(self, name) for name in _SUMMARY_FIELDS}

    @property
    def scores(self) -> list[float]:
        """The scores to train on. A failed grading never beats a real one, whatever the reward function's range."""
        lowest = min(grade.score for grade in self.grades)
        return [lowest if _has_failed(grade) else grade.score for grade in self.grades]

    def responses(self) -> list[Response]:
        assert self.tokens
        return self.tokens.responses()

    def age(self, version: int) -> int:
        """Return by how many steps the group's oldest token lags this version of the policy."""
        return version - min(self.tokens.lengths_after) if self.tokens else 0


def _has_failed(grade: Grade) -> bool:
    return bool(grade.error) and grade.acc == 0


def check_groups(groups: Iterable[Group]) -> None:
    """Stop the run if the groups' grades say nothing about their responses."""
    check_grades([group.grades for group in groups])


def grades_of(groups: Sequence[Group]) -> list[Grade]:
    return [grade for group in groups for grade in group.grades]


def accuracies(grades: Sequence[Grade]) -> Tensor:
    """The grades' `acc` in float64, with NaN for those that have none."""
    return torch.tensor([math.nan if grade.acc is None else grade.acc for grade in grades], dtype=torch.float64)


def build_batch(groups: Sequence[Group], step: int, buffer: OverlongBufferConfig, limit: int) -> Batch:
    grades, tokens = grades_of(groups), [group.tokens for group in groups if group.tokens]
    lengths = [length for group in groups for length in group.lengths]
    experts = [each.experts for each in tokens if each.experts is not None]
    batch = Batch(
        prompts=[group.prompt for group in groups],
        n=len(groups[0].grades),
        lengths=torch.tensor(lengths),
        truncated=torch.tensor([truncated for group in groups for truncated in group.truncated]),
        acc=accuracies(grades).float(),
        scores=torch.tensor([score for group in groups for score in group.scores], dtype=torch.float32),
        penalties=torch.tensor([overlong_penalty(length, limit, buffer) for length in lengths], dtype=torch.float32),
        tokens=torch.from_numpy(np.concatenate([each.ids for each in tokens])),
        rollout_log_probs=torch.from_numpy(np.concatenate([each.log_probs for each in tokens])),
        ages=torch.from_numpy(np.concatenate([(step - each.versions).astype(np.uint8) for each in tokens])),
        experts=torch.from_numpy(np.concatenate(experts)) if experts else None,
        out_of_bounds=torch.tensor([group.verdict == "out_of_bounds" for group in groups for _ in group.grades]),
        failed=torch.tensor([_has_failed(grade) for grade in grades]),
    )
    if any(group.turn_reward is not None for group in groups):
        batch = replace(batch, turn_rewards=torch.from_numpy(np.concatenate([each.turn_rewards() for each in tokens])))
    if not any(group.replies for group in groups):
        return batch
    return batch.without_replies([transcript for each in tokens for transcript in each.transcripts()])


def accuracy_metrics(prefix: str, groups: Sequence[Group]) -> dict[str, float]:
    """The mean `acc`, overall and for each source. It is left out wherever one of the responses has none."""
    return _mean_by_source(f"{prefix}/acc", groups, lambda grade: grade.acc)


def score_metrics(prefix: str, groups: Sequence[Group]) -> dict[str, float]:
    """The mean score, overall and for each source."""
    return _mean_by_source(f"{prefix}/score", groups, lambda grade: grade.score)


def _mean_by_source(name: str, groups: Sequence[Group], read: Callable[[Grade], float | None]) -> dict[str, float]:
    """Average a figure of the grades, overall and for each source, over the responses that have a ground truth."""
    by_name: dict[str, list] = defaultdict(list, {name: []})
    for group in groups:
        for grade in group.grades:
            if grade.status != "no_ground_truth":
                by_name[name].append(read(grade))
                by_name[f"{name}/{group.prompt.data_source}"].append(read(grade))
    return {key: fmean(values) if values else math.nan for key, values in sorted(by_name.items()) if None not in values}


def component_metrics(prefix: str, groups: Sequence[Group]) -> dict[str, float]:
    """The reward function's further numbers, overall and for each source, over the responses that have them."""
    values = defaultdict(list)
    for group in groups:
        for key, value in (item for grade in group.grades for item in grade.components.items()):
            name = f"{prefix}/{'own_' * (key in _TAKEN_NAMES)}{key.replace('/', '_')}"
            values[name].append(value)
            values[f"{name}/{group.prompt.data_source}"].append(value)
    return {name: fmean(each) for name, each in sorted(values.items())}


def rollout_metrics(groups: Sequence[Group], algorithm: AlgorithmConfig, limit: int) -> dict[str, float]:
    """Compute the metrics of all groups that a step used up, including those that failed the filter."""
    grades = grades_of(groups)
    lengths = [length for group in groups for length in group.lengths]
    verdicts = Counter(group.verdict for group in groups)
    metrics = accuracy_metrics("reward", groups) | component_metrics("reward", groups)
    metrics |= {
        "reward/score": fmean(grade.score for grade in grades),
        "reward/timeouts": sum(grade.status == "timeout" for grade in grades),
        "reward/errors": sum(grade.status == "error" for grade in grades),
        "rollout/responses": len(lengths),
        "rollout/tokens": sum(lengths) - sum(group.reply_tokens for group in groups),
        "rollout/response_length": fmean(lengths),
        "rollout/truncated_fraction": fmean(truncated for group in groups for truncated in group.truncated),
    }
    if algorithm.filter != "none":
        metrics |= {"filter/drawn": len(groups)} | {f"filter/{verdict}": verdicts[verdict] for verdict in VERDICTS}
    if (buffer := algorithm.overlong_buffer).enable:
        metrics["reward/overlong_penalty"] = fmean(overlong_penalty(length, limit, buffer) for length in lengths)
    return metrics


def turn_metrics(prefix: str, groups: Sequence[Group]) -> dict[str, float]:
    responses = sum(len(group.grades) for group in groups)
    metrics = {
        f"{prefix}/turns": 1 + sum(group.replies for group in groups) / responses,
        f"{prefix}/reply_tokens": sum(group.reply_tokens for group in groups) / responses,
        f"{prefix}/environment_failures": sum(group.environment_failures for group in groups),
    }
    if rewards := [group.turn_reward for group in groups if group.turn_reward is not None]:
        metrics[f"{prefix}/turn_reward"] = sum(rewards) / responses
    return metrics


def describe_failures(groups: Sequence[Group]) -> str:
    verdicts = Counter(group.verdict for group in groups)
    counts = ", ".join(f"{verdicts[verdict]} {verdict.replace('_', ' ')}" for verdict in VERDICTS[1:])
    truncated = fmean(truncated for group in groups for truncated in group.truncated)
    return (
        f"{verdicts['passed']} of {len(groups)} groups passed the filter ({counts}; "
        f"{truncated:.0%} of the responses hit data.max_response_length)"
    )
