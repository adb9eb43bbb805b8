"""What the trainer asks of the engines, wherever they run: new weights, a step's groups, and an evaluation's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from torch import Tensor

from prime_megatron.config.residency import Phase
from prime_megatron.data.batch import Batch
from prime_megatron.data.stream import PromptStream
from prime_megatron.errors import RunError, StopRequested
from prime_megatron.rollout.engines.interface import CacheUse
from prime_megatron.rollout.groups import Group, build_batch, check_groups, describe_failures, rollout_metrics
from prime_megatron.rollout.kept import OnKept
from prime_megatron.rollout.prefixes import Completions, Prefix
from prime_megatron.rollout.sampling import step_window
from prime_megatron.rollout.sections import RolloutSections
from prime_megatron.rollout.state import RolloutState

MAX_EMPTY_ROUNDS = 3

Weights = Callable[[], Iterator[tuple[str, Tensor]]]
"""A function that streams the policy's tensors under their Hugging Face names. Every rank has to drain the stream."""
Purpose = Literal["rollout", "eval"]


class Phases(Protocol):
    """The trainer's offloader, which times each phase and keeps on the GPU what that phase needs."""

    def phase(self, phase: Phase, at_work: str | None = None) -> AbstractContextManager[None]: ...

    def load_for(self, phase: Phase) -> None: ...


@dataclass(frozen=True)
class Rollout:
    """The groups that a step has used up, and the batch that it trains on."""

    batch: Batch
    groups: list[Group]
    """Every group that the step used up, including those that failed the filter."""
    kept: list[Group]
    """The groups that are in the batch."""
    position: int
    """How many of the stream's prompts are used up. Those of the groups that are left to the next step are not."""
    metrics: dict[str, float]
    warning: str | None


class Generation(ABC):
    """The trainer's view of the engines. A step calls `sync_weights`, `generate` and, after training, `end_step`."""

    def __init__(self, sections: RolloutSections, train: PromptStream, validation: PromptStream | None) -> None:
        self._sections, self._train, self._validation = sections, train, validation
        self._state = self._state_before_step = RolloutState(0)

    @abstractmethod
    def sync_weights(self, weights: Weights, purpose: Purpose = "rollout") -> None:
        """Give the engines the policy's weights, for one `generate` or `complete`, or with `eval` one `validate`."""

    def generate(self, step: int, start: int, on_kept: OnKept | None = None) -> Rollout:
        """Sample, grade and filter the step's groups. `start` prompts of the stream were used up before it.

        Meanwhile rank 0 calls `on_kept` for each group that becomes certain to be trained on. If this raises
        `StopRequested`, the rollout state is as the last step left it.
        """
        self._state_before_step = self._state
        state = self._state if self._state.groups else RolloutState(start)
        groups: list[Group] = []
        for _ in range(MAX_EMPTY_ROUNDS):
            taken, state = self._take_groups(state, step, on_kept)
            groups += taken
            if kept := self._groups_to_train_on(groups):
                break
        else:
            raise RunError(
                f"Nothing to train on after {MAX_EMPTY_ROUNDS} rounds of sampling: {describe_failures(groups)}. "
                "If all are wrong, check the answer format and the verifier; if all are right, use harder problems."
            )
        self._state = replace(state, cache_use=CacheUse())
        self._before_training(step)
        return self._rollout(groups, kept, state, step, start)

    @abstractmethod
    def end_step(self) -> None:
        """Take over what the engines have generated while the step trained, if they can do that."""

    def validate(self) -> list[Group]:
        """Sample and grade the validation prompts. This may raise `StopRequested`."""
        assert self._validation
        groups = self._sample_validation(self._validation)
        check_groups(groups)
        return groups

    def complete(self, prefixes: Sequence[Prefix], n: int, seed: str, may_stop: bool = False) -> Completions:
        """Generate and grade `n` completions of each prefix, with seeds computed from `seed` and its address.

        It needs a `sync_weights` of its own. With `may_stop` it may raise `StopRequested`, which takes the step's
        `generate` back: the rollout state is then as the last step left it.
        """
        try:
            return self._sample_completions(prefixes, n, seed, may_stop)
        except StopRequested:
            self._state = self._state_before_step
            raise

    def rollout_state(self) -> bytes:
        """Serialise the unfinished groups that the next step continues. Empty unless `max_staleness` is set."""
        return self._state.to_bytes() if self._state.groups else b""

    def load_rollout_state(self, data: bytes) -> None:
        """Restore the unfinished groups from a checkpoint."""
        self._state = RolloutState.from_bytes(data, self._train)

    @abstractmethod
    def _sample_step(self, state: RolloutState, step: int, on_kept: OnKept | None) -> RolloutState:
        """Draw and generate until the step can take its groups. This may raise `StopRequested`."""

    @abstractmethod
    def _sample_validation(self, stream: PromptStream) -> list[Group]:
        """Generate and grade the validation groups."""

    @abstractmethod
    def _sample_completions(self, prefixes: Sequence[Prefix], n: int, seed: str, may_stop: bool) -> Completions:
        """Generate and grade the completions for `complete`."""

    @abstractmethod
    def _before_training(self, step: int) -> None:
        """Put the engines to sleep, or to work on the next step, now that this one has its groups."""

    def _take_groups(self, state: RolloutState, step: int, on_kept: OnKept | None) -> tuple[list[Group], RolloutState]:
        """Return the groups that the step uses up, and the state without them."""
        window = step_window(self._sections)
        window.add_groups(state.groups, step)
        if not window.ready:
            state, window = self._sample_step(state, step, on_kept), step_window(self._sections)
            window.add_groups(state.groups, step)
        taken = dict.fromkeys(window.taken())
        groups = [state.groups[number] for number in taken]
        check_groups(groups)
        return groups, replace(state, groups=[group for at, group in enumerate(state.groups) if at not in taken])

    def _groups_to_train_on(self, groups: list[Group]) -> list[Group]:
        """Choose those that passed, in the order of their prompts. The `accuracy` filter fills up with the others."""
        chosen = [group for group in groups if group.verdict == "passed"]
        if self._sections.algorithm.filter == "accuracy":
            chosen += [group for group in groups if group.verdict != "passed"]
        return chosen[: self._sections.data.prompts_per_step]

    def _rollout(self, groups: list[Group], kept: list[Group], left: RolloutState, step: int, start: int) -> Rollout:
        data, algorithm = self._sections.data, self._sections.algorithm
        batch = build_batch(kept, step, algorithm.overlong_buffer, data.max_response_length)
        position = left.next_position - len(left.groups)
        held_out = sum(map(self._train.is_held_out, range(start, position)))
        metrics = rollout_metrics(groups, algorithm, data.max_response_length) | {
            "data/epoch": position / len(self._train),
            "data/overlong_prompts": max(position - start - len(groups) - held_out, 0),
            "rollout/staleness": int(batch.ages.max()),
        }
        if self._sections.rollout.max_staleness:
            metrics["rollout/stale_fraction"] = int(batch.ages.count_nonzero()) / len(batch.ages)
            metrics["rollout/carried_groups"] = len(left.groups)
        if (use := left.cache_use).steps:
            metrics["rollout/kv_cache_usage"] = use.usage_sum / use.steps
            metrics["rollout/kv_cache_peak"] = use.peak_usage
            metrics["rollout/preemptions"] = use.preemptions
        # Filling up is routine under the `accuracy` filter, and the metrics show it.
        worth_a_warning = len(kept) < data.prompts_per_step or kept[0].verdict != "passed"
        warning = f"{describe_failures(groups)}; training on {len(kept)}." if worth_a_warning else None
        return Rollout(batch, groups, kept, position, metrics, warning)
