"""Runs the calls of an environment in threads, beside generation, and decides how long the turn loop waits for them."""

import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

IDLE_SECONDS = 0.05
# A reproducible engine waits for a tick's replies while they keep coming this often, and for this long at most.
PATIENCE_SECONDS, MOST_PATIENCE_SECONDS = 0.5, 10

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")


class Calls(Generic[Key, Result]):
    """The calls that are under way, at most one for each key."""

    def __init__(self, workers: int, reproducible: bool) -> None:
        self._threads, self._reproducible = ThreadPoolExecutor(workers, "environment"), reproducible
        self._calls: dict[Key, Future[Result]] = {}
        self._slow: set[Key] = set()

    def start(self, key: Key, call: Callable[[], Result]) -> None:
        self._calls[key] = self._threads.submit(call)

    def take_done(self, keys: Iterable[Key], is_idle: bool) -> dict[Key, Future[Result]]:
        """Hand over those of these calls that have ended. `is_idle` says that the engine has nothing to generate.

        What is in a batch sways its rounding, so a reproducible engine uses quick calls at a fixed tick.
        """
        calls = {self._calls[key]: key for key in keys}
        pending = {call for call, key in calls.items() if self._reproducible and key not in self._slow}
        if not pending and is_idle:
            wait(calls, IDLE_SECONDS, FIRST_COMPLETED)
        deadline, arriving = time.monotonic() + MOST_PATIENCE_SECONDS, True
        while pending and arriving and time.monotonic() < deadline:
            done, pending = wait(pending, PATIENCE_SECONDS, FIRST_COMPLETED)
            arriving = bool(done)
        self._slow.update(calls[call] for call in pending)
        ended = {key: call for call, key in calls.items() if call.done()}
        for key in ended:
            self.drop(key)
        return ended

    def drop(self, key: Key) -> None:
        """Forget a key's call, if it has one. A call that has not started is never made."""
        self._slow.discard(key)
        if call := self._calls.pop(key, None):
            call.cancel()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
