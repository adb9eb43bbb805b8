"""Generation on the trainer's own ranks, which take turns between generating and training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from prime_megatron.config import Config
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import choose_dtype, join_world
from prime_megatron.errors import StopRequested
from prime_megatron.models.files import WeightReader
from prime_megatron.rewards.grading import Grader
from prime_megatron.rollout.carry import Carry
from prime_megatron.rollout.engines import start_engine
from prime_megatron.rollout.groups import Group, graded_groups
from prime_megatron.rollout.sampler import Sampler
from prime_megatron.settings.residency import Phase
from prime_megatron.trainer.context import Context
from prime_megatron.trainer.inputs.rl import Inputs
from prime_megatron.trainer.sampling import sample_step, sample_validation, with_environment

Weights = Callable[[], Iterator[tuple[str, Tensor]]]


def start_sampler(
    inputs: Inputs, config: Config, grader: Grader, heartbeat: Heartbeat, stop_requested: Callable[[], bool]
) -> Sampler:
    folder, device = inputs.folders["model.path"], join_world()
    shape, dtype = WeightReader(folder).architecture, choose_dtype(config.model.dtype, device)
    engine = start_engine(config.rollout, folder, shape, device, dtype, config.max_length, config.run.seed)
    return Sampler(
        with_environment(engine, config, inputs.tokenizer), grader, inputs.tokenizer, heartbeat, stop_requested
    )


class ColocatedGeneration:
    """Implements `Generation`."""

    def __init__(self, context: Context, inputs: Inputs, sampler: Sampler, weights: Weights) -> None:
        self._config, self._offloader, self._inputs, self._weights = context.config, context.offloader, inputs, weights
        self.sampler, self.engine = sampler, sampler.engine

    def fill(self, carry: Carry, step: int) -> Carry:
        with self._awake("rollout"):
            return sample_step(self.sampler, self._config, self._inputs.train, carry, step)

    def start_ahead(self, carry: Carry, step: int) -> None:
        pass

    def collect(self, carry: Carry) -> Carry:
        return carry

    def validate(self) -> list[Group]:
        assert self._inputs.validation
        with self._awake("eval"):
            dumps = bool(self._config.tracking.dump_rollouts)
            return graded_groups(sample_validation(self.sampler, self._config, self._inputs.validation, dumps))

    @contextmanager
    def _awake(self, phase: Phase) -> Iterator[None]:
        def weights() -> Iterator[tuple[str, Tensor]]:
            yield from self._weights()
            self._offloader.load_for(phase)  # before the engine takes its KV cache

        with self._offloader.phase("sync", "policy"):
            self.engine.wake(weights())
        with self._offloader.phase(phase):
            try:
                yield
            except StopRequested:
                self.engine.sleep()  # saving needs the memory
                raise
            self.engine.sleep()
