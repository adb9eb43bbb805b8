"""What the training ranks and the rollout ranks say to each other.

A task is followed by the weights, the groups to go on with, or the prefixes to complete. The last two are answered.
The rollout ranks keep only the weights in between. So a checkpoint needs nothing from them, and the training ranks can
still save when one of them is lost.
"""

import json
from typing import Literal, NamedTuple

import torch.distributed as dist

from prime_megatron.data.stream import PromptStream
from prime_megatron.distributed.world import broadcast
from prime_megatron.rollout.state import RolloutState

# Counters in the channel's store.
ANSWERED = "answered"
"""The tasks to sample that the rollout ranks have done."""
AWAITED = "awaited"
"""The tasks to sample that the training ranks have begun to wait for."""
STOPS = "stops"
"""Above 0 once either side has been asked to stop."""
TICKS = "ticks"
"""The sampler's ticks, which show the training ranks that it is getting on."""


class RolloutTask(NamedTuple):
    """What the rollout ranks are to do next."""

    kind: Literal["sync", "rollout", "eval", "complete"]
    version: int = 0
    """The step whose weights the engines have."""
    lag: int = 0
    """How many steps after that one the groups are for."""
    sends_kept: bool = False
    """Whether each group that is kept goes to the training ranks at once, ahead of the answer."""

    def to_bytes(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "RolloutTask":
        return cls(*json.loads(data))


def share_received_state(received: bytes, stream: PromptStream) -> RolloutState | None:
    """Give every rank of a side the groups that its first rank has received, if any. Their experts stay there."""
    if dist.get_rank() == 0:
        state = RolloutState.from_bytes(received, stream) if received else None
        if dist.get_world_size() > 1:
            broadcast(state.to_bytes(with_experts=False) if state else b"")
        return state
    data = broadcast(b"")
    return RolloutState.from_bytes(data, stream) if data else None
