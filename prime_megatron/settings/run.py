"""The keys of the run itself: its folder and length, its checkpoints, and what it keeps on the GPU."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from prime_megatron.settings.section import Section


class RunConfig(Section):
    dir: Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]
    """The run's folder. A run that is already there continues."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Sets the order of prompts and every response's seed."""
    total_steps: PositiveInt | None = None
    """Steps to train. A step is one rollout and its updates."""
    total_epochs: PositiveFloat | None = None
    """Passes over the data, in place of `total_steps`; filtered prompts count. With neither key, one pass."""
    eval_every_steps: NonNegativeInt = 50
    """Steps between evaluations, besides those before and after training. 0: only those two."""
    eval_before_training: bool = True
    """Evaluate the model as it starts."""
    start_from: Path | None = None
    """Branch from another run's folder, or from one of its checkpoints. The steps count on from there."""
    stop_on_collapse: bool = False
    """Save and stop at a collapse warning."""
    max_idle_steps: NonNegativeInt = 10
    """Save and stop after this many steps in a row whose advantages are all 0. 0: never."""
    max_skipped_updates: PositiveInt = 3
    """The run stops after this many updates in a row with a non-finite loss or gradient."""
    stall_timeout_minutes: PositiveFloat = 30.0
    """The job ends when a rank makes no progress for this long."""


class CheckpointConfig(Section):
    every_steps: NonNegativeInt = 50
    """Steps between checkpoints. 0: not by steps. There is always one at the end, and when a run is stopped."""
    every_minutes: NonNegativeFloat = 30.0
    """Minutes between checkpoints. 0: not by time."""
    in_background: bool = True
    """Train on while a checkpoint is written. Until then the ranks hold a copy of it in host memory."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints stay."""
    keep_every_steps: NonNegativeInt = 0
    """Also save at each multiple of this many steps, and never remove those. 0: none."""
    keep_best: bool = True
    """Never remove the best checkpoint, save one at each best evaluation, and export that model to `best_model/`."""


class ScoreConfig(Section):
    threshold: float = 0.0
    """`score`: a step is judged right if its score is above this."""


class OffloadConfig(Section):
    gradients: bool = True
    """Free a model's gradient buffers outside its update."""
    optimizer: bool = False
    """Keep master weights and Adam moments in host memory outside their model's update."""
    policy: bool = False
    """Keep the policy's weights in host memory while idle."""
    reference: bool = False
    """Keep the references' weights in host memory while idle. Under LoRA they are the adapters' base too."""
    reward_model: bool = False
    """Keep the reward model's weights in host memory while idle."""
