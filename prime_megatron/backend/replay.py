"""Hands each rank the experts to replay for its own tokens of its own packs. Rank 0 alone holds all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from prime_megatron.backend.packing import Pack, Sequences
from prime_megatron.distributed.world import host_group


class _Span(NamedTuple):
    """Tokens of one row's body that lie in this rank's share of a pack."""

    row: int
    start: int
    stop: int
    at: int
    """Where these tokens begin in the share."""


def fetch_experts(packs: Sequence[Pack], sequences: Sequences, part: int, parts: int, width: int) -> list[Tensor]:
    """For each pack, [tokens / parts, width] on the host: those of its `part`-th share, with 0 outside the bodies.

    Every rank calls this. `sequences.experts` is read on rank 0 only.
    """
    spans = [_spans(pack, sequences, part, parts) for pack in packs]
    wanted = torch.tensor([span[:3] for own in spans for span in own], dtype=torch.long).reshape(-1, 3)
    fetched = _serve(sequences, wanted, width) if dist.get_rank() == 0 else _ask(wanted, width)
    shares, position = [], 0
    for pack, own in zip(packs, spans, strict=True):
        shares.append(share := fetched.new_zeros(len(pack.token_ids) // parts, width))
        for span in own:
            length = span.stop - span.start
            share[span.at : span.at + length] = fetched[position : position + length]
            position += length
    return shares


def _spans(pack: Pack, sequences: Sequences, part: int, parts: int) -> list[_Span]:
    size = len(pack.token_ids) // parts
    first, spans, passed = part * size, [], 0
    for row in pack.rows:
        length = len(sequences.bodies[row])
        if length:
            offset = int(pack.in_bodies[passed])
            start, stop = max(offset, first), min(offset + length, first + size)
            if start < stop:
                spans.append(_Span(row, start - offset, stop - offset, start - first))
        passed += length
    return spans


def _ask(wanted: Tensor, width: int) -> Tensor:
    group = host_group()
    experts = torch.zeros(int((wanted[:, 2] - wanted[:, 1]).sum()), width, dtype=torch.uint8)
    dist.send(torch.tensor([len(wanted)]), 0, group)
    if len(wanted):
        dist.send(wanted, 0, group)
        dist.recv(experts, 0, group)
    return experts


def _serve(sequences: Sequences, own: Tensor, width: int) -> Tensor:
    """Answer the other ranks in turn. Returns this rank's own."""

    def cut(wanted: Tensor) -> Tensor:
        assert sequences.experts is not None
        parts = [sequences.experts[row][start:stop] for row, start, stop in wanted.tolist()]
        return torch.cat(parts).to(torch.uint8) if parts else torch.zeros(0, width, dtype=torch.uint8)

    for rank in range(1, dist.get_world_size()):
        dist.recv(count := torch.zeros(1, dtype=torch.long), rank, host_group())
        if count:
            dist.recv(wanted := torch.zeros(int(count), 3, dtype=torch.long), rank, host_group())
            dist.send(cut(wanted), rank, host_group())
    return cut(own)
