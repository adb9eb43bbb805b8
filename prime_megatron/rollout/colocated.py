"""Generation on the trainer's own ranks, which take turns between generating and training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch.distributed as dist
from torch import Tensor

from prime_megatron.data.stream import PromptStream
from prime_megatron.errors import StopRequested
from prime_megatron.rollout.generation import Generation, Phases, Purpose, Weights
from prime_megatron.rollout.groups import Group
from prime_megatron.rollout.kept import KeptGroups, OnKept
from prime_megatron.rollout.prefixes import Completions, Prefix
from prime_megatron.rollout.sampler import Sampler
from prime_megatron.rollout.sampling import sample_completions, sample_step, sample_validation
from prime_megatron.rollout.sections import RolloutSections
from prime_megatron.rollout.state import RolloutState


class ColocatedGeneration(Generation):
    """An engine on every training rank. It wakes when it gets weights, and sleeps while the models train."""

    def __init__(
        self,
        sections: RolloutSections,
        train: PromptStream,
        validation: PromptStream | None,
        sampler: Sampler,
        phases: Phases,
    ) -> None:
        super().__init__(sections, train, validation)
        self.sampler, self.engine, self._phases = sampler, sampler.engine, phases

    def sync_weights(self, weights: Weights, purpose: Purpose = "rollout") -> None:
        def stream() -> Iterator[tuple[str, Tensor]]:
            yield from weights()
            self._phases.load_for(purpose)  # before the engine takes its KV cache

        with self._phases.phase("sync", "policy"):
            self.engine.wake(stream())

    def end_step(self) -> None:
        """The engines have slept through the step's training, so there is nothing to take over."""

    def close(self) -> None:
        """Release the engine, so that the process can exit."""
        self._phases.load_for("rollout")  # vLLM has to wake before it can let its memory go
        self.engine.close()

    def _sample_step(self, state: RolloutState, step: int, on_kept: OnKept | None) -> RolloutState:
        sample = partial(sample_step, self.sampler, self._sections, self._train, state, step)
        with self._sampling("rollout"):
            if on_kept is None:
                return sample()

            def deliver(*_: int) -> None:
                if dist.get_rank() == 0:
                    self._kept.deliver(self._train, on_kept)

            state = sample(on_kept=self._kept.send, progress=deliver)
            deliver()
            return state

    @cached_property
    def _kept(self) -> KeptGroups:
        return KeptGroups(dist.distributed_c10d._get_default_store())

    def _sample_completions(self, prefixes: Sequence[Prefix], n: int, seed: str, may_stop: bool) -> Completions:
        with self._sampling("rollout"):
            completions = sample_completions(self.sampler, self._sections, prefixes, n, seed, may_stop)
            self.engine.sleep()
        return completions

    def _sample_validation(self, stream: PromptStream) -> list[Group]:
        with self._sampling("eval"):
            groups = sample_validation(self.sampler, self._sections, stream, self._sections.dumps_rollouts)
            self.engine.sleep()
        return groups

    def _before_training(self, step: int) -> None:
        self.engine.sleep()

    @contextmanager
    def _sampling(self, purpose: Purpose) -> Iterator[None]:
        with self._phases.phase(purpose):
            try:
                yield
            except StopRequested:
                self.engine.sleep()  # saving needs the memory
                raise
