"""A response of several turns, as tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Transcript:
    """The model's turns, and between them an environment's replies (its observations). It ends with a turn."""

    token_ids: Sequence[int] | np.ndarray
    replies: Sequence[Sequence[int]] = ()
    """The start and end of each reply among the tokens, with what the chat template puts around it."""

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
        return Transcript(self.token_ids[:end], [span for span in self.replies if span[1] < length])

    def turns(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the tokens of each reply and of the turn after it. The first turn's reply is empty."""
        ids, spans = np.asarray(self.token_ids, dtype=int).tolist(), [(0, 0), *self.replies]
        ends = [*(start for start, _ in self.replies), len(ids)]
        for (start, turn_start), end in zip(spans, ends, strict=True):
            yield ids[start:turn_start], ids[turn_start:end]
