"""A response of several turns, as tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Transcript:
    """The model's turns, and between them an environment's replies (its observations). It ends with a turn."""

    token_ids: Sequence[int] | np.ndarray
    replies: Sequence[Sequence[int]] = ()
    """The start and end of each reply among the tokens, with what the chat template puts around it."""
    environment_seed: int | None = None
    """The seed of the environment's instance that gave the replies, with which another reaches the same state."""

    @cached_property
    def is_own(self) -> np.ndarray:
        """For each token, whether the model wrote it."""
        mask = np.ones(len(self.token_ids), dtype=bool)
        for start, end in self.replies:
            mask[start:end] = False
        return mask

    @property
    def last_turn_start(self) -> int:
        return self.replies[-1][1] if self.replies else 0

    def cut(self, length: int) -> "Transcript":
        """Cut the transcript to at most `length` tokens. A reply that leaves no room for a turn is cut off whole."""
        end = next((min(start, length) for start, end in self.replies if end >= length), length)
        return replace(
            self, token_ids=self.token_ids[:end], replies=[span for span in self.replies if span[1] < length]
        )

    def turn_end(self, number: int) -> int:
        """Return how many tokens there are up to the end of a turn. Turns count from 0."""
        return self.replies[number][0] if number < len(self.replies) else len(self.token_ids)

    def turn(self, number: int) -> tuple[list[int], list[int]]:
        """Return the tokens of the reply before a turn, and those of the turn. The first turn's reply is empty."""
        start, turn_start = self.replies[number - 1] if number else (0, 0)
        ids = np.asarray(self.token_ids[start : self.turn_end(number)], dtype=int).tolist()
        return ids[: turn_start - start], ids[turn_start - start :]

    def turns(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the tokens of each reply and of the turn after it."""
        return map(self.turn, range(len(self.replies) + 1))
