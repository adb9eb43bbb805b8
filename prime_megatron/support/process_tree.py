"""Ending every process that a helper has started, those that left its session or outlived their parent included."""

import atexit
import ctypes
import os
import signal
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from prime_megatron.support.processes import follow_parent

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Make this process, in place of init, the new parent of any descendant whose own parent ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_descendants(spared: Container[int] = ()) -> None:
    """Kill this process's children, but for the `spared`, and then the orphans that it adopts from them."""
    forbidden = set()
    while children := [pid for pid in _children() if pid not in spared and pid not in forbidden]:
        for pid in children:
            try:
                with suppress(ProcessLookupError, ChildProcessError):  # another thread has reaped it
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
            except PermissionError:  # it runs as another user, as under sudo
                forbidden.add(pid)


def take_descendants_along(parent: int) -> None:
    """Make this helper end its descendants when it exits, and exit on SIGHUP, which it gets when `parent` dies.

    Call this before importing a user's code, so that the exit handlers of that code run first.
    """

    def leave(*_: object) -> None:
        end_descendants()
        os._exit(1)

    follow_parent(parent)
    adopt_orphans()
    atexit.register(end_descendants)
    signal.signal(signal.SIGHUP, leave)
    signal.signal(signal.SIGALRM, leave)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGHUP)


def _children() -> list[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # the usual case, in which /proc need not be read
        return []
    children = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # it has gone
            _state, parent, *_ = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.append(int(pid))
    return children
