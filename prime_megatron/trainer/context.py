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
from prime_megatron.settings.residency import ModelName
from prime_megatron.workers.offloader import Offloader

Learners = Mapping[ModelName, Learner]


@dataclass
class Context:
    """As it is made, it logs nothing and is never asked to stop, which suits checks and benchmarks."""

    config: Config
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    log: SilentLog = field(default_factory=SilentLog)
    stop_requested: Callable[[], bool] = lambda: False
    """As this rank sees it. Ranks have to agree before they act."""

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
        """May raise `StopRequested` until it changes a model."""

    @abstractmethod
    def evaluate(self, step: int) -> dict[str, float]:
        """Empty without validation data. May raise `StopRequested`."""

    def carried(self) -> bytes:
        """What a checkpoint has to hold besides the learners and the position."""
        return b""

    def take_up(self, carried: bytes) -> None:
        """What `carried` gave, if it gave anything."""
        raise NotImplementedError
