"""The marks with which a key says, at its field, when it is used and whether a resumed run may change it.

    kl_in: Annotated[Literal["reward", "loss"], TRAIN, NO_KL, FIXED] = "reward"

This key is read by `train`, has no effect without a KL term, and cannot change at a resume. A section's `USAGE` holds
marks for all of its keys. A key's own readers and resume rule replace those, and its conditions are added to them.
A key for which no resume rule is given cannot change, which is the safe choice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prime_megatron.config.unused import Situation


class Readers(Flag):
    """The commands that read a key."""

    TRAIN = auto()
    SFT = auto()
    TRAIN_PRM = auto()
    EVAL = auto()
    LABEL = auto()
    AUDIT = auto()
    """It also reads the keys of `train`, except those that are marked `Skipped`."""
    SCORE_WITH_MODEL = auto()
    SCORE_WITH_FUNCTION = auto()


TRAIN, SFT, TRAIN_PRM, EVAL, LABEL, AUDIT, SCORE_WITH_MODEL, SCORE_WITH_FUNCTION = Readers
SCORE = SCORE_WITH_MODEL | SCORE_WITH_FUNCTION
TRAINING = TRAIN | SFT | TRAIN_PRM
GENERATING = TRAIN | EVAL | LABEL
WITH_PROMPTS = GENERATING | SFT
ON_MEGATRON = TRAINING | SCORE_WITH_MODEL
WITH_MODEL = ON_MEGATRON | GENERATING
EVERY_COMMAND = WITH_MODEL | SCORE | AUDIT


class OnChange(Flag):
    """What follows when a resumed run or a branch changes a key. The change is always listed."""

    FREE = auto()
    """Nothing more."""
    FIXED = auto()
    """A resume is refused, since the rest of the run would be another experiment. A branch may change the key."""
    REGENERATES = auto()
    """The unfinished groups in the checkpoint were drawn, generated or graded under the key, so they are dropped."""
    REGENERATES_AHEAD = auto()
    """The same, but only for groups that rollout ranks have generated ahead."""
    NEW_MEASURE = auto()
    """The same model now gets another accuracy, so later figures are not compared with earlier ones."""
    OTHER_ROWS = auto()
    """The key chooses the rows of a file, or what is read of them."""


FREE, FIXED, REGENERATES, REGENERATES_AHEAD, NEW_MEASURE, OTHER_ROWS = OnChange
CHANGES_THE_TASK = REGENERATES | NEW_MEASURE


@dataclass(frozen=True)
class FixedEntries:
    """Marks a mapping that may change, except for the entries whose names start with `prefix`."""

    prefix: str


@dataclass(frozen=True)
class Unused:
    """A condition under which a key has no effect, although the command reads it."""

    reason: str
    """For the warning. It may name a setting, as in `{config.actor.loss}`, and the key's `{section}`."""
    applies: Callable[["Situation"], object]
    under: Readers = EVERY_COMMAND


@dataclass(frozen=True)
class Instead:
    """Says what the commands that do not read a key take in its place."""

    commands: Readers
    reason: str


@dataclass(frozen=True)
class Misleads:
    """Marks a key that looks as if these commands read it. They name it even when it comes from a preset."""

    commands: Readers


@dataclass(frozen=True)
class Skipped:
    """Marks a key of `train` that these commands do not read, although they run its steps."""

    commands: Readers


NOT_IN_AUDIT = Skipped(AUDIT)
Mark = Skipped | Readers | OnChange | FixedEntries | Unused | Instead | Misleads
