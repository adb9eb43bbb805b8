"""Time limits that do not tighten when the machine is busy."""

import os
import time
from collections.abc import Sequence

MAX_STRETCH = 3
"""However busy the machine, a limit ends after this many times its length."""


def threads_of(pid: int) -> list[str]:
    """Return a process's threads, or none once it is gone."""
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []


def _seconds_queued(pid: int) -> float:
    """Return the longest wait for a core among a process's threads, or 0 if the kernel does not say."""
    longest = 0
    for thread in threads_of(pid):
        try:
            with open(f"/proc/{pid}/task/{thread}/schedstat", "rb") as file:
                longest = max(longest, int(file.read().split()[1]))
        except (OSError, IndexError):
            continue
    return longest / 1e9


class Deadline:
    """A time limit that counts running and sleeping, and not the time that processes wait for a core."""

    def __init__(self, seconds: float, pids: Sequence[int]) -> None:
        self._seconds = seconds
        self._pids = pids
        self._start = time.monotonic()
        self._queued_before: float | None = None
        self._excused = 0.0

    @property
    def wall_seconds(self) -> float:
        return time.monotonic() - self._start

    def seconds_used(self) -> float:
        return self.wall_seconds - self._excused

    def passed(self) -> bool:
        """Say whether the limit has passed. Quick work ends before the first call, which reads the counters."""
        queued = sum(map(_seconds_queued, self._pids))
        if self._queued_before is None:
            self._queued_before = queued
        self._excused = max(self._excused, queued - self._queued_before)
        return self.seconds_used() > self._seconds or self.wall_seconds > MAX_STRETCH * self._seconds
