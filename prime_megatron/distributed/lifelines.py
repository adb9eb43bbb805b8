"""How the first training rank learns at once that a rollout rank is lost.

It waits for one word from each of them. The kernel closes the connections of a process that dies, which ends that wait.
"""

import json
import threading
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from prime_megatron.distributed.failure import DIED, Failure

_LONGER_THAN_ANY_RUN = timedelta(days=3650)
_GOODBYE, _FAILED = 0, 1


class Loss(NamedTuple):
    place: str
    """The rank's number in the job, and its host."""
    failure: Failure


class Lifelines:
    """The first training rank's connections to the rollout ranks, which `places` describes for messages."""

    def __init__(self, store: dist.Store, places: list[str]) -> None:
        self._store, self._places = store, places
        self._group = dist.ProcessGroupGloo(store, 0, len(places) + 1, _LONGER_THAN_ANY_RUN)
        self._dead: list[str] = []
        self._lost, self._ended = threading.Event(), threading.Semaphore(0)
        self._watchers = [threading.Thread(target=self._watch, args=(at,), daemon=True) for at in range(len(places))]
        for watcher in self._watchers:
            watcher.start()

    def loss(self, seconds: float = 0) -> Loss | None:
        """Return the loss of a rank, waiting so long for one. A death comes before the failures that it causes."""
        if not self._lost.wait(seconds):
            return None
        if self._dead:
            return Loss(self._dead[0], Failure(1, f"{DIED}: {self._dead[0]} was killed, or crashed in native code."))
        at, status, message = json.loads(self._store.get("failure"))
        return Loss(self._places[at], Failure(status, message))

    def wait_for_goodbyes(self) -> None:
        """Wait until every rollout rank has said goodbye, or one is lost."""
        for _ in self._watchers:
            self._ended.acquire()
            if self._lost.is_set():
                return
        for watcher in self._watchers:
            watcher.join()

    def _watch(self, at: int) -> None:
        word = torch.tensor([_FAILED])
        try:
            self._group.recv([word], at + 1, 0).wait()  # type: ignore[attr-defined]
        except RuntimeError:
            self._dead.append(self._places[at])
        if word != _GOODBYE:
            self._lost.set()
        self._ended.release()


class Lifeline:
    """A rollout rank's connection to the first training rank. `at` is its number among the rollout ranks."""

    def __init__(self, store: dist.Store, at: int, ranks: int) -> None:
        self._store, self._at = store, at
        self._group = dist.ProcessGroupGloo(store, at + 1, ranks + 1, _LONGER_THAN_ANY_RUN)

    def say_goodbye(self) -> None:
        self._group.send([torch.tensor([_GOODBYE])], 0, 0).wait()  # type: ignore[attr-defined]

    def hand_over(self, failure: Failure) -> None:
        """Leave it to the training ranks to end the job with this failure. Returns once the first of them is gone."""
        try:
            self._store.compare_set("failure", "", json.dumps([self._at, failure.status, failure.message]))
            self._group.send([torch.tensor([_FAILED])], 0, 0).wait()  # type: ignore[attr-defined]
            self._group.recv([torch.zeros(1)], 0, 0).wait()  # type: ignore[attr-defined]  # it never sends
        except RuntimeError:  # the connection has closed
            return
