"""How ranks tell each other about a tick while their engines go on generating."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch
import torch.distributed as dist

from prime_megatron.distributed.world import COLLECTIVE_TIMEOUT, gather

T = TypeVar("T")


class BackgroundGather(Generic[T]):
    """A `gather` in a thread. Between `start` and `result`, nothing else may use the host's process group."""

    def __init__(self, replicas: int) -> None:
        self._thread = ThreadPoolExecutor(1, "exchange")
        self._values: Future[list[T]] = Future()
        self._replica_group = None
        if (ranks := dist.get_world_size() // replicas) > 1:
            self._replica_group, _ = dist.new_subgroups(ranks, timeout=COLLECTIVE_TIMEOUT, backend="gloo")

    def start(self, value: T) -> None:
        self._values = self._thread.submit(gather, value)

    def is_done(self) -> bool:
        """Whether all ranks have given their value. The ranks of a replica ask together, and get the same answer."""
        done = torch.tensor(int(self._values.done()), device="cpu")
        if self._replica_group:
            dist.all_reduce(done, dist.ReduceOp.MAX, self._replica_group)
        return bool(done)

    def result(self) -> list[T]:
        """Return every rank's value, waiting until all have given theirs."""
        return self._values.result()
