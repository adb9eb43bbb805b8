"""A response of several turns, as tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Transcript:
    """The model's turns, and between them an environment's replies. It ends with a turn."""

    token_ids: Sequence[int] | np.ndarray
    replies: Sequence[Sequence[int]] = ()
    """Where each starts and ends, with what the chat template puts around it."""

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
        """To at most so many tokens. A reply that leaves no room for a turn goes too."""
        end = next((min(start, length) for start, end in self.replies if end >= length), length)
        return Transcript(self.token_ids[:end], [span for span in self.replies if span[1] < length])

    def turns(self) -> Iterator[tuple[list[int], list[int]]]:
        """Each turn, after the reply before it. The first has none."""
        ids, spans = np.asarray(self.token_ids, dtype=int).tolist(), [(0, 0), *self.replies]
        ends = [*(start for start, _ in self.replies), len(ids)]
        for (start, turn_start), end in zip(spans, ends, strict=True):
            yield ids[start:turn_start], ids[turn_start:end]
