"""Cuts a pack's queries into blocks, and sorts those of one size into buckets that take one product each.

A *row* is one token's query heads for one key head: queries are [T * kv_heads, group, D].
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from prime_megatron.kernels.segments import Segments
from prime_megatron.kernels.sizes import CPU_BLOCK_TOKENS, round_up

_MULTIPLE = 16  # of both sizes: oneDNN compiles a kernel for each new shape, and each bucket has a fixed cost
_BUCKET_SCORES = 1 << 20  # so that they stay in cache


class _Block(NamedTuple):
    start: int
    length: int
    keys: Tensor
    """The tokens that any of its queries sees, ending with its own."""


@dataclass(frozen=True)
class Bucket:
    """Sizes are rounded up by repeating a block's last token. As a key it is masked; as a query it is spare."""

    matrices: int
    query_rows: Tensor  # [kv_heads * blocks * queries]
    spare_rows: Tensor  # places in `query_rows`
    key_tokens: Tensor  # [blocks * keys]
    mask: Tensor  # [blocks, queries * group, the last few keys or with a window all], added to the scores
    results: slice  # its rows among those of all buckets


@dataclass(frozen=True)
class Plan:
    buckets: list[Bucket]
    rows: int
    result_of_row: Tensor  # [T * kv_heads]


@lru_cache(maxsize=2)  # every layer asks for the same one, with or without the window
def plan_blocks(segments: Segments, kv_heads: int, group: int, dtype: torch.dtype, window: int | None = None) -> Plan:
    by_size = defaultdict(list)
    for visible, (*_, own) in zip(segments.visible_tokens, segments.spans, strict=True):
        for start in range(own.start, own.stop, CPU_BLOCK_TOKENS):
            stop = min(start + CPU_BLOCK_TOKENS, own.stop)
            seen = visible[: len(visible) - (own.stop - stop)]
            block = _Block(start, stop - start, seen if window is None else seen[-(stop - start + window - 1) :])
            by_size[round_up(block.length, _MULTIPLE), round_up(len(block.keys), _MULTIPLE)].append(block)

    buckets, rows = [], 0
    for (queries, keys), blocks in by_size.items():
        most = max(_BUCKET_SCORES // (kv_heads * group * queries * keys), 1)
        for first in range(0, len(blocks), most):
            buckets.append(_bucket(blocks[first : first + most], queries, keys, rows, kv_heads, group, dtype, window))
            rows = buckets[-1].results.stop
    # A spare row follows the row that it repeats.
    every = torch.cat([bucket.query_rows for bucket in buckets])
    firsts = torch.full((sum(segments.query_lengths) * kv_heads,), rows)
    return Plan(buckets, rows, firsts.scatter_reduce_(0, every, torch.arange(rows), "amin"))


def _bucket(
    blocks: list[_Block],
    queries: int,
    keys: int,
    first_row: int,
    kv_heads: int,
    group: int,
    dtype: torch.dtype,
    window: int | None,
) -> Bucket:
    starts, lengths, seen = torch.tensor([(b.start, b.length, len(b.keys)) for b in blocks]).T[..., None]
    places = torch.arange(queries).minimum(lengths - 1)  # [blocks, queries]
    rows = (starts + places) * kv_heads + torch.arange(kv_heads)[:, None, None]
    last_visible = (seen - lengths + places).repeat_interleave(group, 1)[..., None]
    if window is None:
        unseen = torch.arange(int(last_visible.min()), keys) > last_visible
    else:
        distance = last_visible - torch.arange(keys)
        unseen = (distance < 0) | (distance >= window)
    return Bucket(
        matrices=kv_heads * len(blocks),
        query_rows=rows.flatten(),
        spare_rows=(torch.arange(queries) >= lengths).expand_as(rows).flatten().nonzero()[:, 0],
        key_tokens=torch.cat([block.keys[torch.arange(keys).clamp_(max=len(block.keys) - 1)] for block in blocks]),
        mask=torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf),
        results=slice(first_row, first_row + rows.numel()),
    )
