"""What a run records besides `metrics.jsonl`."""

from typing import Literal

from pydantic import Field

from prime_megatron.settings.section import Section


class TrackingConfig(Section):
    """Experiment trackers, and the responses that are saved for the report."""

    trackers: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Trackers that get every metric as well. Each needs the extra of the same name."""

    name: str | None = Field(default=None, min_length=1, max_length=128, pattern=r"^[^/\\.][^/\\]*$")
    """The run's name in the trackers. null: the last part of `run.dir`."""

    wandb_project: str = Field(default="prime-megatron", pattern=r"^[^/\\#?%:]{1,128}$")
    """The Weights & Biases project. W&B's own `WANDB_*` variables apply."""

    samples_every_steps: int = Field(default=10, ge=1)
    """Save sampled groups, with each token's credit, this often, and at the first and the last step."""

    sample_groups: int = Field(default=2, ge=0, le=64)
    """How many groups (a prompt and its responses) to save each time. 0 saves none."""

    dump_rollouts: Literal["jsonl", "parquet"] | None = None
    """Write every graded response to `rollouts/`, filtered and held-out ones included."""
