"""Where a step's groups come from."""

from dataclasses import dataclass, replace
from typing import Protocol

from prime_megatron.data.batch import Batch
from prime_megatron.data.stream import PromptStream
from prime_megatron.errors import RunError
from prime_megatron.rollout.carry import Carry
from prime_megatron.rollout.engines.interface import CacheUse
from prime_megatron.rollout.groups import Group, build_batch, describe_failures, graded_groups, rollout_metrics
from prime_megatron.rollout.sampler import window_of
from prime_megatron.rollout.window import Quota
from prime_megatron.settings.algorithm import AlgorithmConfig
from prime_megatron.settings.data import DataConfig

MAX_EMPTY_ROUNDS = 3


class Generation(Protocol):
    """The engines, wherever they run. Each call gives them the policy's weights as they are."""

    def fill(self, carry: Carry, step: int) -> Carry:
        """Draw and generate until the step can take its groups. May raise `StopRequested`."""

    def start_ahead(self, carry: Carry, step: int) -> None:
        """Engines that can work while `step` trains begin to fill the next one."""

    def collect(self, carry: Carry) -> Carry:
        """What `start_ahead` has made of it."""

    def validate(self) -> list[Group]:
        """May raise `StopRequested`."""


@dataclass(frozen=True)
class Rollout:
    batch: Batch
    groups: list[Group]
    """All that the step used up, filtered ones included."""
    kept: list[Group]
    position: int
    """How many of the stream's prompts are used up. Carried ones are not."""
    metrics: dict[str, float]
    warning: str | None


class RolloutSource:
    def __init__(
        self,
        generation: Generation,
        data: DataConfig,
        algorithm: AlgorithmConfig,
        max_staleness: int,
        stream: PromptStream,
    ) -> None:
        self._generation, self._data, self._algorithm, self._stream = generation, data, algorithm, stream
        self._quota = Quota(data.prompts_per_step, algorithm.max_prompts_drawn(data.prompts_per_step), max_staleness)
        self.carry = Carry(0)
        """The groups that the next step continues. It has none unless `max_staleness` is set."""

    def begin_step(self, step: int, start: int) -> Rollout:
        """If this raises `StopRequested`, `carry` is as the last step left it."""
        carry, limit = self.carry if self.carry.draws else Carry(start), self._data.max_response_length
        groups: list[Group] = []
        for _ in range(MAX_EMPTY_ROUNDS):
            taken, carry = self._take(carry, step)
            groups += taken
            if kept := self._choose(groups):
                break
        else:
            raise RunError(
                f"Nothing to train on after {MAX_EMPTY_ROUNDS} rounds of sampling: {describe_failures(groups)}. "
                "If all are wrong, check the answer format and the verifier; if all are right, use harder problems."
            )
        self.carry, position = replace(carry, cache_use=CacheUse()), carry.next_position - len(carry.draws)
        self._generation.start_ahead(self.carry, step)

        batch = build_batch(kept, step, self._algorithm.overlong_buffer, limit)
        held_out = sum(map(self._stream.is_held_out, range(start, position)))
        metrics = rollout_metrics(groups, self._algorithm, limit) | {
            "data/epoch": position / len(self._stream),
            "data/overlong_prompts": max(position - start - len(groups) - held_out, 0),
            "rollout/staleness": int(batch.ages.max()),
        }
        if self._quota.slack:
            metrics["rollout/stale_fraction"] = int(batch.ages.count_nonzero()) / len(batch.ages)
            metrics["rollout/carried_groups"] = len(carry.draws)
        if (use := carry.cache_use).steps:
            metrics["rollout/kv_cache_usage"] = use.usage_sum / use.steps
            metrics["rollout/kv_cache_peak"] = use.peak_usage
            metrics["rollout/preemptions"] = use.preemptions
        # Filling up is routine under the `accuracy` filter, and the metrics show it.
        worth_a_warning = len(kept) < self._quota.wanted or kept[0].verdict != "passed"
        warning = f"{describe_failures(groups)}; training on {len(kept)}." if worth_a_warning else None
        return Rollout(batch, groups, kept, position, metrics, warning)

    def end_step(self) -> None:
        self.carry = self._generation.collect(self.carry)

    def _take(self, carry: Carry, step: int) -> tuple[list[Group], Carry]:
        if not window_of(carry.draws, self._quota, step).ready:
            carry = self._generation.fill(carry, step)
        taken = dict.fromkeys(window_of(carry.draws, self._quota, step).taken())
        groups = graded_groups(carry.draws[number] for number in taken)
        return groups, replace(carry, draws=[draw for at, draw in enumerate(carry.draws) if at not in taken])

    def _choose(self, groups: list[Group]) -> list[Group]:
        """Those that passed, in draw order, and under the `accuracy` filter then the others."""
        passed = [group for group in groups if group.verdict == "passed"]
        failed = [group for group in groups if group.verdict != "passed" and self._algorithm.filter == "accuracy"]
        return (passed + failed)[: self._quota.wanted]
