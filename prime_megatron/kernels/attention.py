"""Causal attention over a pack of sequences, some of which continue a shared prompt."""

from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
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
        return cls(tuple(query_lengths), tuple(prefixes), device)

    @property
    def starts(self) -> list[int]:
        return [0, *accumulate(self.query_lengths[:-1])]


def packed_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments, *, scale: float, backend: str) -> Tensor:
    """q [T, heads, D], k and v [T, kv_heads, D] -> [T, heads, D]."""
    outputs = []
    for start, length, (first, shared) in zip(segments.starts, segments.query_lengths, segments.prefixes, strict=True):
        own, prefix = slice(start, start + length), slice(first, first + shared)
        inputs = q[own], torch.cat([k[prefix], k[own]]), torch.cat([v[prefix], v[own]])
        mask = q.new_ones(length, shared + length, dtype=torch.bool).tril(shared) if shared else None
        output = F.scaled_dot_product_attention(
            *(x.transpose(0, 1)[None] for x in inputs),
            attn_mask=mask,
            is_causal=not shared,
            scale=scale,
            enable_gqa=True,
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)
