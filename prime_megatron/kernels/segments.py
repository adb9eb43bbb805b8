"""How a pack's tokens attend to each other, and the index tensors that every layer reuses."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor


@dataclass(frozen=True)
class Segments:
    """A pack's tokens as consecutive segments. Each attends causally to itself, and wholly to its prefix."""

    query_lengths: tuple[int, ...]
    prefixes: tuple[tuple[int, int], ...]  # (start, length) in the pack; length 0 for none
    device: torch.device

    @classmethod
    def build(cls, query_lengths: list[int], prefixes: list[tuple[int, int]], device: torch.device) -> "Segments":
        if len(query_lengths) != len(prefixes) or min(query_lengths, default=0) < 1:
            raise ValueError("a pack needs at least one segment, each with a token or more and one prefix")
        tokens = sum(query_lengths)
        if any(length and not 0 <= start < start + length <= tokens for start, length in prefixes):
            raise ValueError("a prefix lies outside the pack")
        return cls(tuple(query_lengths), tuple(prefix if prefix[1] else (0, 0) for prefix in prefixes), device)

    @cached_property
    def spans(self) -> list[tuple[slice, slice]]:
        """For each segment: its prefix, and its own tokens."""
        bounds = pairwise(accumulate(self.query_lengths, initial=0))
        return [(slice(at, at + length), slice(*own)) for (at, length), own in zip(self.prefixes, bounds, strict=True)]

    @cached_property
    def key_lengths(self) -> list[int]:
        return [shared + own for (_, shared), own in zip(self.prefixes, self.query_lengths, strict=True)]

    @cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        """Where each segment's queries start, and its gathered keys: int32 [segments + 1] each."""
        queries, keys = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(self.device, non_blocking=True)
            for lengths in (self.query_lengths, self.key_lengths)
        )
        return queries, keys

    @cached_property
    def key_index(self) -> Tensor | None:
        """The tokens that each segment attends to, one segment after another. None if that is the pack as it is."""
        if not any(length for _, length in self.prefixes):
            return None
        index = torch.cat([torch.arange(span.start, span.stop) for spans in self.spans for span in spans])
        return index.to(self.device, non_blocking=True)
