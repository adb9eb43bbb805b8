"""What the turn loop asks of an environment."""

from collections.abc import Sequence
from typing import Protocol

from prime_megatron.data.prompt import Prompt
from prime_megatron.rewards.task import Status


class EnvironmentFailure(Exception):
    """The environment is at fault, and not the model. The response ends, and counts as a failed grading does."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status, self.message = status, message


class Episode(Protocol):
    """One response's dealings with the environment."""

    def step(self, turns: Sequence[str], is_last: bool, in_thinking: bool = False) -> list[str] | None:
        """Return the replies to the last of the turns so far, or None to end. This runs in a thread, and may block.

        If `is_last`, the replies go unread. `in_thinking` says whether the last turn starts inside thinking.
        """

    def close(self) -> None:
        """End the episode. This is called from another thread than `step`, which may be under way."""


class Environment(Protocol):
    workers: int
    """The number of calls that the environment takes at a time."""

    def open(self, prompt: Prompt, seed: int) -> Episode: ...

    def describe(self) -> str: ...

    def close(self) -> None: ...
