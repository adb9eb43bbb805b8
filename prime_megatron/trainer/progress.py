"""How far a run has come."""

from dataclasses import dataclass

from prime_megatron.runs.checkpoints import Manifest
from prime_megatron.settings.run import RunConfig


@dataclass
class Progress:
    config: RunConfig
    epoch_rows: int
    rows_per_step: int
    step: int = 0
    position: int = 0
    """How many rows of the data stream are used up."""
    unrecorded_metrics: dict[str, float] | None = None
    """The last step's metrics, until its evaluation has ended and they are logged."""
    responses: int = 0
    """The number of responses sampled so far, filtered ones included."""
    data_start_step: int = 0

    def restore(self, manifest: Manifest) -> None:
        self.step, self.position, self.data_start_step = manifest.step, manifest.position, manifest.data_start_step
        self.unrecorded_metrics = manifest.unrecorded_metrics
        uncounted = manifest.position * manifest.config["rollout"]["n"]
        self.responses = uncounted if manifest.responses is None else manifest.responses

    @property
    def done(self) -> bool:
        total = self.config.total_steps
        return self.step >= total if total else self.position >= self._end_position

    @property
    def total_steps(self) -> float:
        """The run's length. If it is set in epochs this is an estimate, since a filter uses up more prompts a step."""
        rate = self.position / (self.step - self.data_start_step) if self.position else self.rows_per_step
        return self.config.total_steps or max(self.data_start_step + self._end_position / rate, self.step)

    @property
    def _end_position(self) -> float:
        return (self.config.total_epochs or 1) * self.epoch_rows
