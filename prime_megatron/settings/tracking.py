"""What a run records besides `metrics.jsonl`."""

from typing import Annotated, Literal

from pydantic import Field

from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import (
    FREE,
    NOT_IN_AUDIT,
    REGENERATES_AHEAD,
    SFT,
    TRAIN,
    TRAIN_PRM,
    TRAINING,
    Misleads,
    Unused,
)

NO_TRACKERS = Unused("there are no tracking.trackers", lambda run: not run.config.tracking.trackers)
NO_WANDB = Unused("wandb is not among tracking.trackers", lambda run: "wandb" not in run.config.tracking.trackers)
NO_SAMPLES = Unused("tracking.sample_groups is 0", lambda run: not run.config.tracking.sample_groups)


class TrackingConfig(Section):
    """Experiment trackers, and the responses that are saved for the report."""

    USAGE = (TRAINING, NOT_IN_AUDIT, FREE)

    trackers: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Trackers that get every metric as well. Each needs the extra of the same name."""

    name: Annotated[str | None, NO_TRACKERS] = Field(
        default=None, min_length=1, max_length=128, pattern=r"^[^/\\.][^/\\]*$"
    )
    """The run's name in the trackers. null: the last part of `run.dir`."""

    wandb_project: Annotated[str, NO_WANDB] = Field(default="prime-megatron", pattern=r"^[^/\\#?%:]{1,128}$")
    """The Weights & Biases project. W&B's own `WANDB_*` variables apply."""

    samples_every_steps: Annotated[int, TRAIN, NO_SAMPLES] = Field(default=10, ge=1)
    """Save sampled groups, with each token's credit, this often, and at the first and the last step."""

    sample_groups: Annotated[int, TRAIN] = Field(default=2, ge=0, le=64)
    """How many groups (a prompt and its responses) to save each time. 0 saves none."""

    dump_rollouts: Annotated[
        Literal["jsonl", "parquet"] | None, TRAIN, Misleads(SFT | TRAIN_PRM), REGENERATES_AHEAD
    ] = None
    """Write every graded response to `rollouts/`, filtered and held-out ones included."""
