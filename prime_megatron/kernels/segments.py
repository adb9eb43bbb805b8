"""How a pack's tokens attend to each other, and the index tensors that every layer reuses."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from prime_megatron.kernels.transfer import to_device


@dataclass(frozen=True)
class Segments:
    """A pack's tokens as consecutive segments. Each attends causally to itself, and wholly to its prefix.

    A prefix lies within one earlier segment, and brings that segment's own prefix along.
    """

    query_lengths: tuple[int, ...]
    prefixes: tuple[tuple[int, int], ...]  # (start, length) in the pack; length 0 for none
    device: torch.device

    @classmethod
    def build(cls, query_lengths: list[int], prefixes: list[tuple[int, int]], device: torch.device) -> "Segments":
        if len(query_lengths) != len(prefixes) or min(query_lengths, default=0) < 1:
            raise ValueError("a pack needs at least one segment, each with a token or more and one prefix")
        starts = accumulate(query_lengths, initial=0)
        if any(n and not 0 <= at < at + n <= start for (at, n), start in zip(prefixes, starts, strict=False)):
            raise ValueError("a prefix must come before its segment in the pack")
        return cls(tuple(query_lengths), tuple(prefix if prefix[1] else (0, 0) for prefix in prefixes), device)

    @property
    def has_prefixes(self) -> bool:
        return any(length for _, length in self.prefixes)

    @cached_property
    def spans(self) -> list[list[slice]]:
        """For each segment, what it attends to: its prefixes, and last its own tokens."""
        starts = list(accumulate(self.query_lengths, initial=0))
        spans: list[list[slice]] = []
        for (at, length), own in zip(self.prefixes, pairwise(starts), strict=True):
            before = [*spans[bisect_right(starts, at) - 1][:-1], slice(at, at + length)] if length else []
            spans.append([*before, slice(*own)])
        return spans

    @cached_property
    def visible_tokens(self) -> list[Tensor]:
        """`spans` as indices, on the host."""
        return [torch.cat([torch.arange(span.start, span.stop) for span in spans]) for spans in self.spans]

    @cached_property
    def key_lengths(self) -> list[int]:
        return [sum(span.stop - span.start for span in spans) for spans in self.spans]

    @cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        """Where each segment's queries start, and its gathered keys: int32 [segments + 1] each."""
        queries, keys = (
            to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), self.device)
            for lengths in (self.query_lengths, self.key_lengths)
        )
        return queries, keys

    @cached_property
    def key_index(self) -> Tensor | None:
        """The tokens that each segment attends to, one segment after another. None if that is the pack as it is."""
        if not self.has_prefixes:
            return None
        return to_device(torch.cat(self.visible_tokens), self.device)
