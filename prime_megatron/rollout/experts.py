"""Brings the experts that the engines chose to rank 0, which alone holds them.

They are some fifty times the size of the tokens. Rank 0 saves them, and sends a training rank those of its own packs.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from prime_megatron.distributed.world import host_group
from prime_megatron.rollout.engines.interface import Response


class Growth(NamedTuple):
    """How a group has grown since it was last shared."""

    rank: int
    """The rank that has generated the group's new tokens."""
    before: Sequence[int]
    after: Sequence[int]
    earlier_experts: np.ndarray | None

    @property
    def added(self) -> int:
        return sum(self.after) - sum(self.before)


def holds_experts() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def without_columns(experts: np.ndarray) -> np.ndarray:
    """Return the [tokens, 0] array that stands for a group's experts on ranks other than 0."""
    return np.zeros((len(experts), 0), np.uint8)


def collect_experts(
    own: Mapping[int, Sequence[Response]], growths: Mapping[int, Growth], width: int
) -> dict[int, np.ndarray]:
    """Return each group's experts: [tokens, width] on rank 0, [tokens, 0] elsewhere. Only new tokens' are sent."""
    collected = {}
    for key, growth in growths.items():
        added = _of_new_tokens(own[key], growth, width) if key in own else None
        if holds_experts():
            if added is None:
                added = np.zeros((growth.added, width), np.uint8)
                if added.size:
                    dist.recv(torch.from_numpy(added), growth.rank, host_group())
            collected[key] = _interleaved(added, growth)
        else:
            if added is not None and added.size:
                dist.send(torch.from_numpy(added), 0, host_group())
            collected[key] = np.zeros((sum(growth.after), 0), np.uint8)
    return collected


def _of_new_tokens(responses: Sequence[Response], growth: Growth, width: int) -> np.ndarray:
    parts = [
        response.experts[before * width :].ljust((after - before) * width, b"\0")
        for response, before, after in zip(responses, growth.before, growth.after, strict=True)
    ]
    return np.frombuffer(bytearray().join(parts), np.uint8).reshape(-1, width)


def _interleaved(added: np.ndarray, growth: Growth) -> np.ndarray:
    """Join each response's earlier experts with its new ones."""
    if not any(growth.before):
        return added
    earlier = growth.earlier_experts
    if earlier is None:
        earlier = np.zeros((sum(growth.before), added.shape[1]), np.uint8)
    old = np.split(earlier, np.cumsum(growth.before)[:-1])
    new = np.split(added, np.cumsum(np.subtract(growth.after, growth.before))[:-1])
    return np.concatenate([part for pair in zip(old, new, strict=True) for part in pair])
