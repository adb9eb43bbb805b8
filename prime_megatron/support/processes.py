"""Helper processes that run users' code: plain subprocesses, which neither import `__main__` nor copy its memory."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def start_helper(module: str, descriptor: int) -> subprocess.Popen:
    """Start a process that runs the module's `main`, with the descriptor and this process's id as arguments."""
    # An editable install may find the package through an import hook, in which case it is not on the path.
    path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    script = f"import sys; sys.path[:] = sys.argv[3:]; from {module} import main; main()"
    return subprocess.Popen(
        [sys.executable, "-c", script, str(descriptor), str(os.getpid()), *path],
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        env={"OMP_NUM_THREADS": "1", **os.environ},
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    )


def follow_parent(parent: int) -> None:
    """Make this helper process die with the thread that started it, and ignore signals meant for the trainer."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    # A scheduler signals every process of a job, and the trainer still needs its helpers to finish its step and save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
