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

from prime_megatron.settings.conditions import NO_REFERENCE, NO_VALIDATION
from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import (
    EVAL,
    EVERY_COMMAND,
    FIXED,
    FREE,
    LABEL,
    NOT_IN_AUDIT,
    REGENERATES,
    SCORE,
    SCORE_WITH_MODEL,
    SFT,
    TRAIN,
    TRAIN_PRM,
    TRAINING,
    Misleads,
    Unused,
)

NO_OTHER_MODEL = Unused("the run loads no reward model", lambda run: not run.offloads("reward_model"), TRAIN)


class RunConfig(Section):
    USAGE = (TRAINING,)

    dir: Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path))), EVERY_COMMAND, FREE]
    """The run's folder. A run that is already there continues."""
    seed: Annotated[int, TRAINING | EVAL | LABEL, FIXED | REGENERATES] = Field(default=0, ge=0, lt=2**32)
    """Sets the order of prompts and every response's seed."""
    total_steps: Annotated[PositiveInt | None, NOT_IN_AUDIT, FREE] = None
    """Steps to train. A step is one rollout and its updates."""
    total_epochs: Annotated[PositiveFloat | None, NOT_IN_AUDIT, FREE] = None
    """Passes over the data, in place of `total_steps`; filtered prompts count. With neither key, one pass."""
    eval_every_steps: Annotated[NonNegativeInt, NO_VALIDATION, NOT_IN_AUDIT, FREE] = 50
    """Steps between evaluations, besides those before and after training. 0: only those two."""
    eval_before_training: Annotated[bool, NO_VALIDATION, NOT_IN_AUDIT, FREE] = True
    """Evaluate the model as it starts."""
    start_from: Annotated[Path | None, NOT_IN_AUDIT, FREE] = None
    """Branch from another run's folder, or from one of its checkpoints. The steps count on from there."""
    stop_on_collapse: Annotated[bool, TRAIN, Misleads(SFT | TRAIN_PRM), NOT_IN_AUDIT, FREE] = False
    """Save and stop at a collapse warning."""
    max_idle_steps: Annotated[NonNegativeInt, TRAIN, Misleads(SFT | TRAIN_PRM), NOT_IN_AUDIT, FREE] = 10
    """Save and stop after this many steps in a row whose advantages are all 0. 0: never."""
    max_skipped_updates: Annotated[PositiveInt, FREE] = 3
    """The run stops after this many updates in a row with a non-finite loss or gradient."""
    stall_timeout_minutes: Annotated[PositiveFloat, EVERY_COMMAND, FREE] = 30.0
    """The job ends when a rank makes no progress for this long."""


class CheckpointConfig(Section):
    USAGE = (TRAINING, NOT_IN_AUDIT, FREE)

    every_steps: NonNegativeInt = 50
    """Steps between checkpoints. 0: not by steps. There is always one at the end, and when a run is stopped."""
    every_minutes: NonNegativeFloat = 30.0
    """Minutes between checkpoints. 0: not by time."""
    in_background: bool = True
    """Train on while a checkpoint is written. The ranks keep host memory for a copy of it."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints stay."""
    keep_every_steps: NonNegativeInt = 0
    """Also save at each multiple of this many steps, and never remove those. 0: none."""
    keep_best: bool = True
    """Never remove the best checkpoint, save one at each best evaluation, and export that model to `best_model/`."""


class ScoreConfig(Section):
    USAGE = (SCORE, FREE)

    threshold: float = 0.0
    """`score`: a step is judged right if its score is above this."""


class OffloadConfig(Section):
    USAGE = (TRAINING, FREE)

    gradients: bool = True
    """Free a model's gradient buffers outside its update."""
    optimizer: bool = False
    """Keep master weights and Adam moments in host memory outside their model's update."""
    policy: Annotated[bool, TRAIN | SFT] = False
    """Keep the policy's weights in host memory while idle."""
    reference: Annotated[bool, TRAIN | SCORE_WITH_MODEL, NO_REFERENCE] = False
    """Keep the references' weights in host memory while idle. Under LoRA they are the adapters' base too."""
    reward_model: Annotated[bool, TRAIN | TRAIN_PRM | SCORE_WITH_MODEL, NO_OTHER_MODEL] = False
    """Keep the reward model's weights in host memory while idle."""
