"""What SIGTERM and Ctrl-C do to a rank."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NoReturn

from prime_megatron.distributed.heartbeat import Heartbeat

STARTED_AT = time.time()
SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequests:
    def __init__(self) -> None:
        self.since = STARTED_AT
        """A STOP file from before this time was meant for another process."""
        self._received: list[int] = []
        self._graceful = False

    @property
    def signalled(self) -> bool:
        return bool(self._received)

    @contextmanager
    def gracefully(self) -> Iterator[None]:
        """Let a signal ask for a stop. Outside this block there is nothing to save, and a signal ends the process."""
        self._graceful = True
        try:
            yield
        finally:
            self._graceful = False

    def on_signal(self, number: int) -> None:
        # A scheduler and torchrun each send SIGTERM, so only a second Ctrl-C means "now". torchrun makes it SIGTERM.
        if signal.SIGINT in self._received:
            exit_now(128 + signal.SIGINT)
        if not self._graceful and not self._received:
            exit_now(128 + number)
        if not self._received and os.environ.get("RANK", "0") == "0":
            _tell("\nStopping, and saving the last whole step. A second Ctrl-C exits at once.")
        self._received.append(number)


@dataclass(frozen=True)
class Supervision:
    """What the supervisor hands to a command."""

    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    stop: StopRequests = field(default_factory=StopRequests)


def listen() -> int:
    """Send the signals' numbers to a pipe, and return its reading end.

    A thread can read that at once. A handler would wait for the main thread, deep in a kernel or a collective.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.set_wakeup_fd(writer)
    return reader


def exit_now(status: int, message: str | None = None) -> NoReturn:
    """End the process without clean-up, which could wait for other ranks for ever. Its workers end with it."""
    if sys.__stderr__ and sys.__stderr__.isatty():
        _tell("\x1b[?25h")  # the progress bar hid the cursor
    if message:
        _tell(message)
    os._exit(status)


def _tell(line: str) -> None:
    with suppress(OSError):  # the same Ctrl-C ended `tee`, or the log is on the disk that is full
        os.write(2, line.encode(errors="backslashreplace") + b"\n")
