"""What the turn loop asks of an environment."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from prime_megatron.data.prompt import Prompt
from prime_megatron.rewards.task import Grade, Status


class EnvironmentFailure(Exception):
    """The environment is at fault, and not the model. The response ends, and counts as a failed grading does."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status, self.message = status, message


class TurnResult(NamedTuple):
    """An environment's answer to one turn."""

    replies: list[str] | None
    """The messages that follow the turn, or None if the response ends with it."""
    reward: float | None = None
    """The turn's reward, if the environment gave one."""


class Episode(Protocol):
    """One response's dealings with the environment."""

    def step(self, turns: Sequence[str], is_last: bool, in_thinking: bool = False) -> TurnResult:
        """Answer the last of the turns so far. This runs in a thread, and may block.

        If `is_last`, the replies go unread. `in_thinking` says whether the last turn starts inside thinking.
        """

    def grade(self, turns: Sequence[str]) -> Grade:
        """Return the outcome of these complete turns, if the environment `grades`. This runs in a thread too."""

    def close(self) -> None:
        """End the episode without waiting. This is called from another thread than `step`, which may be under way."""


class Environment(Protocol):
    workers: int
    """The number of calls that the environment takes at a time."""
    grades: bool
    """Whether its episodes grade themselves, in place of the grader."""

    def open(self, prompt: Prompt, seed: int) -> Episode: ...

    def describe(self) -> str: ...

    def close(self) -> None:
        """End all episodes, and wait until they have closed."""
