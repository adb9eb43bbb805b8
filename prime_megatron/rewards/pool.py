"""A pool of grading processes that can be killed.

Python cannot interrupt a thread that is stuck in sympy or in a user's function, and `multiprocessing` would import the
trainer's `__main__` or fork its memory. So each thread here drives one plain subprocess (worker.py) over a socket.
"""

import contextlib
import os
import pickle
import queue
import signal
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from typing import Any

from prime_megatron.errors import RunError, UserError
from prime_megatron.rewards.sandbox.inside.clock import Deadline
from prime_megatron.rewards.task import Grade, Task, TimeLimit
from prime_megatron.support.processes import start_helper

STARTUP_SECONDS = 300.0
"""The time that a process gets to start or to import a library, which is slow on a cluster's shared disk."""

_POLL_SECONDS = 0.05


def available_cores() -> int:
    """Return the number of cores that this job may run on, which is its CPU affinity."""
    return len(os.sched_getaffinity(0))


class _Process:
    """One grading process. It dies with the thread that made it."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        ours, theirs = Pipe()
        self._connection: Connection = ours
        with theirs:
            self._process = start_helper("prime_megatron.rewards.worker", theirs.fileno())
        self.greeting = pickle.dumps(dict(settings))

    def ask(self, request: bytes, limit: TimeLimit, closing: threading.Event) -> Any:
        """Send a request and return its result. Meanwhile the process may send the time limit of its next work."""
        self._connection.send_bytes(request)
        deadline = Deadline(limit.seconds, [self._process.pid])
        while not closing.is_set():
            if self._connection.poll(_POLL_SECONDS):
                message = self._connection.recv()
                if not isinstance(message, TimeLimit):
                    return message
                limit, deadline = message, Deadline(message.seconds, [self._process.pid])
            elif deadline.passed():
                raise TimeoutError(f"TimeoutError: a grading took longer than {limit.name} ({limit.seconds:g} s)")
        raise EOFError

    def kill(self) -> str:
        """End the process, with whatever a reward function started, and say how it ended."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        status = self._process.wait()
        self._connection.close()
        return signal.strsignal(-status) or "" if status < 0 else f"exit status {status}"


class _Slot:
    """A place for one grading process, which is replaced whenever it hangs or dies."""

    def __init__(self, settings: Mapping[str, Any], closing: threading.Event) -> None:
        self._settings = settings
        self._closing = closing
        self._process: _Process | None = None

    def start(self) -> _Process:
        if self._process is None:
            try:
                self._process = process = _Process(self._settings)
                refusal = process.ask(process.greeting, TimeLimit(STARTUP_SECONDS), self._closing)
            except (EOFError, OSError) as error:
                raise RunError(f"a grading process did not start: {self.stop() or error}") from error
            if refusal is not None:
                self.stop()
                raise UserError(refusal)
        return self._process

    def stop(self) -> str | None:
        process, self._process = self._process, None
        return process.kill() if process else None

    def grade(self, task: Task) -> Grade:
        wrong_score = self._settings["wrong_score"]
        try:
            return self.start().ask(pickle.dumps(task), TimeLimit.usual(self._settings), self._closing)
        except TimeoutError as error:
            self.stop()
            return Grade.of(0.0, wrong_score, "timeout", error=str(error))
        except (EOFError, OSError):
            return Grade.of(0.0, wrong_score, "error", error=f"the grading process died: {self.stop()}")
        except Exception as error:  # noqa: BLE001 - a future waits on this thread, and rows can hold unpicklable things
            self.stop()
            return Grade.of(0.0, wrong_score, "error", error=f"{type(error).__name__}: {error}")


class Pool:
    """A pool of up to `size` grading processes, started on demand. `settings` is a `RewardConfig` as a dict."""

    def __init__(self, settings: Mapping[str, Any], size: int) -> None:
        self.size = size
        self._settings = settings
        self._queue: queue.SimpleQueue[tuple[Task, Future[Grade]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)
        self._lock = threading.Lock()
        self._closing = threading.Event()

    def warm(self) -> list[Future[None]]:
        """Start every process. Each future tells how one start went."""
        with self._lock:
            return [self._add_thread() for _ in range(self.size - len(self._threads))]

    def submit(self, task: Task) -> Future[Grade]:
        future: Future[Grade] = Future()
        with self._lock:
            if self._closing.is_set():
                raise RuntimeError("the grading pool is closed")
            self._queue.put((task, future))
            if len(self._threads) < self.size and not self._idle.acquire(blocking=False):
                self._add_thread()
        return future

    def close(self) -> None:
        """Cancel queued work and kill the processes, without waiting for gradings under way."""
        with self._lock:
            self._closing.set()
            threads, self._threads = self._threads, []
        for _ in threads:
            self._queue.put(None)
        for thread in threads:
            thread.join()

    def _add_thread(self) -> Future[None]:
        started: Future[None] = Future()
        thread = threading.Thread(target=self._serve, args=(started,), name="grader", daemon=True)
        thread.start()
        self._threads.append(thread)
        return started

    def _serve(self, started: Future[None]) -> None:
        slot = _Slot(self._settings, self._closing)
        try:
            slot.start()
            started.set_result(None)
        except (UserError, RunError) as error:  # each grading tries again, and reports it
            started.set_exception(error)
        while (item := self._queue.get()) is not None:
            task, future = item
            if self._closing.is_set():
                future.cancel()
            grade = slot.grade(task) if future.set_running_or_notify_cancel() else None
            self._idle.release()  # before the caller wakes, so that calls in sequence reuse one process
            if grade is not None:
                future.set_result(grade)
        slot.stop()
