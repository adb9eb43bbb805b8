"""Splits a job into training ranks and rollout ranks.

Each side gets a default process group of its own, so Megatron and vLLM both see a whole world. A channel joins them.
"""

import socket
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from prime_megatron.distributed.lifelines import Lifeline, Lifelines, Loss
from prime_megatron.distributed.world import COLLECTIVE_TIMEOUT, gather

POLL_SECONDS = 0.001
# A transfer can fail a moment before the lifeline that explains why.
EXPLANATION_SECONDS = 10


class RolloutChannel:
    """The connection between the two sides. Every rank makes one, and so leaves the job's world for its side's.

    The job's last ranks are those that generate.

    Of the training ranks only the first talks to the other side. Once a rollout rank is lost, it sends and receives
    nothing, and waits for nothing.
    """

    def __init__(self, rollout_ranks: int) -> None:
        rank, self.size, backend = dist.get_rank(), dist.get_world_size(), dist.get_backend()
        self.training_ranks = first = self.size - rollout_ranks
        self.generates = rank >= first
        self.store = dist.PrefixStore("channel", dist.distributed_c10d._get_default_store()).clone()  # type: ignore[attr-defined]
        """A store for the counters that one side raises while the other is busy."""
        places = gather(f"rank {rank} on {socket.gethostname()}")
        dist.destroy_process_group()
        side, own, size = ("rollout", rank - first, rollout_ranks) if self.generates else ("training", rank, first)
        dist.init_process_group(
            backend, store=dist.PrefixStore(side, self.store), rank=own, world_size=size, timeout=COLLECTIVE_TIMEOUT
        )
        self._leads = own == 0
        if self._leads:
            self._messages = _connect("gloo", dist.PrefixStore("messages", self.store), int(self.generates), 2)
        if rank == 0 or self.generates:
            place = own + 1 if self.generates else 0
            self._weights = _connect(backend, dist.PrefixStore("weights", self.store), place, rollout_ranks + 1)
        store = dist.PrefixStore("lifelines", self.store)
        self._lifelines = Lifelines(store, places[first:]) if rank == 0 else None
        self.lifeline = Lifeline(store, own, rollout_ranks) if self.generates else None

    def send(self, message: bytes) -> None:
        """Send a message from this side's first rank to the other side's. On other ranks this does nothing."""
        if self._leads:
            self._broadcast(self._messages, torch.tensor([len(message)]), int(self.generates))
            if message:
                data = torch.frombuffer(bytearray(message), dtype=torch.uint8)
                self._broadcast(self._messages, data, int(self.generates))

    def receive(self) -> bytes:
        """Receive the other side's message on this side's first rank. It is empty elsewhere, and after a loss."""
        size, source = torch.zeros(1, dtype=torch.long), int(not self.generates)
        if not self._leads or not self._broadcast(self._messages, size, source) or not size:
            return b""
        data = torch.empty(int(size), dtype=torch.uint8)
        return data.numpy().tobytes() if self._broadcast(self._messages, data, source) else b""

    def pass_weights(self, bucket: Tensor) -> None:
        """Copy a bucket from the first training rank into the rollout ranks' tensors. Only those ranks call this."""
        self._broadcast(self._weights, bucket, 0)

    def loss(self) -> Loss | None:
        """Return the rollout rank that has died or failed, if any. Only the first training rank knows."""
        return self._lifelines.loss() if self._lifelines else None

    def wait_for_goodbyes(self) -> None:
        """Wait until every rollout rank has ended its work, or one is lost."""
        if self._lifelines:
            self._lifelines.wait_for_goodbyes()

    def _broadcast(self, group: Any, tensor: Tensor, source: int) -> bool:
        """Broadcast a tensor, and return whether that took place. The loss of a rollout rank ends the wait."""
        if not self._lifelines:
            group.broadcast(tensor, source).wait()
            return True
        if self.loss():
            return False
        try:
            work = group.broadcast(tensor, source)
            while not work.is_completed():
                if self._lifelines.loss(POLL_SECONDS):
                    group.abort()  # or NCCL's kernel would keep the GPU from saving
                    return False
            work.wait()
        except RuntimeError:
            if not self._lifelines.loss(EXPLANATION_SECONDS):
                raise
            return False
        return True


def _connect(backend: str, store: dist.Store, rank: int, size: int) -> Any:
    """Create a process group outside the default one. torch's stubs leave out the methods that it is called by."""
    if backend == "gloo":
        return dist.ProcessGroupGloo(store, rank, size, COLLECTIVE_TIMEOUT)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = COLLECTIVE_TIMEOUT
    return dist.ProcessGroupNCCL(store, rank, size, options)
