"""What every trainer is handed, and what the loop asks of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from prime_megatron.backend.gpt import Runtime
from prime_megatron.backend.learner import Learner
from prime_megatron.backend.startup import start_runtime
from prime_megatron.config import Config
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.runs.log import SilentLog
from prime_megatron.workers.offloader import Offloader

Learners = Mapping[str, Learner]
"""The models that a run trains, by role. The first is the one that the run is for."""


@dataclass
class Context:
    """A trainer's config, runtime and log. By default it logs nothing and never stops, as benchmarks need."""

    config: Config
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    log: SilentLog = field(default_factory=SilentLog)
    stop_requested: Callable[[], bool] = lambda: False
    """Whether this rank has been asked to stop. Ranks have to agree before they act."""

    def __post_init__(self) -> None:
        config = self.config
        self.runtime: Runtime = replace(
            start_runtime(config.parallel, config.model, config.usable_kernels),
            heartbeat=self.heartbeat,
            max_skipped_updates=config.run.max_skipped_updates,
        )
        self.offloader = Offloader(config.offload, self._announce)

    def _announce(self, phase: str) -> None:
        self.heartbeat.beat(phase)
        self.log.phase(phase.replace("_", " "))


class StepResult(NamedTuple):
    position: int
    """How many rows of the data stream are used up."""
    metrics: dict[str, float]


class Trainer(ABC):
    learners: Learners
    stop_reason: str | None = None
    """Set by a step, alike on every rank, when more would be useless. The loop saves the run, and ends it with this."""

    @abstractmethod
    def step(self, step: int, position: int, total_steps: float) -> StepResult:
        """Take one step. It may raise `StopRequested` as long as it has changed no model."""

    @abstractmethod
    def evaluate(self, step: int) -> dict[str, float]:
        """Return the held-out metrics, or none without validation data. It may raise `StopRequested`."""

    def rollout_state(self) -> bytes:
        """Return the unfinished groups that the next step continues, for a checkpoint."""
        return b""

    def load_rollout_state(self, state: bytes) -> None:
        """Restore the unfinished groups from a checkpoint."""
        raise NotImplementedError
