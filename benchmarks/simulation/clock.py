"""Replicas as threads with simulated clocks. One runs at a time, the one that is furthest behind, so runs repeat."""

import heapq
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any


class Cluster:
    def __init__(self, replicas: int, exchange_seconds: float) -> None:
        self.replicas, self._exchange_seconds = replicas, exchange_seconds
        self.times = [0.0] * replicas
        self._own = threading.local()
        self._turns = [threading.Semaphore(0) for _ in range(replicas)]
        self._runnable = [(0.0, replica) for replica in range(replicas)]
        # Exchanges are numbered. Each has every replica's value with the time at which it was given.
        self._started = [0] * replicas
        self._given: dict[int, dict[int, tuple[float, Any]]] = defaultdict(dict)
        self._blocked: list[int] = []

    @property
    def replica(self) -> int:
        return self._own.replica

    def run(self, program: Callable[[], Any]) -> list[Any]:
        """What `program` returns on each replica."""
        results: list[Future[Any]] = [Future() for _ in self.times]

        def main(replica: int) -> None:
            self._own.replica = replica
            self._turns[replica].acquire()
            try:
                results[replica].set_result(program())
            except Exception as error:  # noqa: BLE001 - raised again in the calling thread
                results[replica].set_exception(error)
            else:
                self._pass_turn()

        for replica in range(self.replicas):
            threading.Thread(target=main, args=(replica,), daemon=True).start()
        self._pass_turn()
        for ended in wait(results, return_when=FIRST_EXCEPTION).done:
            ended.result()
        return [result.result() for result in results]

    def start(self, value: Any) -> None:
        """With `is_done` and `result`, this stands for `BackgroundGather`."""
        replica = self.replica
        self._started[replica] += 1
        self._given.pop(self._started[replica] - 2, None)
        self._latest()[replica] = self.times[replica], value
        if len(self._latest()) == self.replicas:
            for other in self._blocked:
                heapq.heappush(self._runnable, (self._end(), other))
            self._blocked = []

    def is_done(self) -> bool:
        now = self.times[self.replica]
        if len(self._latest()) < self.replicas:  # those that are behind may yet give theirs in time
            heapq.heappush(self._runnable, (now, self.replica))
            self._wait_for_turn()
        return len(self._latest()) == self.replicas and self._end() <= now

    def result(self) -> list[Any]:
        if len(self._latest()) < self.replicas:
            self._blocked.append(self.replica)
            self._wait_for_turn()
        self.times[self.replica] = max(self.times[self.replica], self._end())
        return [value for _, (_, value) in sorted(self._latest().items())]

    def gather(self, value: Any) -> list[Any]:
        self.start(value)
        return self.result()

    def _latest(self) -> dict[int, tuple[float, Any]]:
        return self._given[self._started[self.replica]]

    def _end(self) -> float:
        return max(time for time, _ in self._latest().values()) + self._exchange_seconds

    def _wait_for_turn(self) -> None:
        self._pass_turn()
        self._turns[self.replica].acquire()

    def _pass_turn(self) -> None:
        if self._runnable:
            self._turns[heapq.heappop(self._runnable)[1]].release()
