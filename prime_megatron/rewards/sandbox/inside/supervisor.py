"""The sandbox's one lasting process. It starts, times and kills the others, and never reads their files."""

import contextlib
import gc
import json
import os
import select
import shutil
import signal
import socket
import sys

from . import jobs
from .clock import Deadline, threads_of
from .confine import Confinement
from .protocol import FILES_PER_PROCESS, Setup

_POLL_SECONDS = 0.02
_MAX_SCRATCH_FILES = 1000
_JOB_FILE = 3
_SCHEDULER_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def main(encoded_setup: str) -> None:
    setup: Setup = json.loads(encoded_setup)
    sys.path += setup["site_packages"]
    del os.environ["LD_LIBRARY_PATH"]
    # A job's stop signal reaches every process, and is for the trainer alone. Programs inherit the mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGCHLD, *_SCHEDULER_SIGNALS))
    if setup["make_scratch"]:
        os.mkdir(setup["scratch"], 0o700)
    is_program = False
    try:
        os.chdir(setup["scratch"])
        with contextlib.suppress(ConnectionError):  # the grader has gone
            is_program = _Supervisor(setup).serve()
    finally:
        if setup["make_scratch"] and not is_program:
            shutil.rmtree(setup["scratch"])
    # A program ends through the interpreter's own shutdown, since many rely on threads, atexit or unflushed files.
    if is_program:
        jobs.run(_JOB_FILE)


class _Supervisor:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._confinement = Confinement(setup)
        self._grader = socket.socket(fileno=0)
        self._null = os.open(os.devnull, os.O_RDWR)

    def serve(self) -> bool:
        """Returns False when the grader hangs up, and True in each confined child."""
        self._check_confinement()
        jobs.prepare()
        gc.freeze()  # or each child's last collection would touch, and so copy, all the memory that it shares
        self._grader.send(b"{}")
        while True:
            message, files, _, _ = socket.recv_fds(self._grader, 64, 2 * FILES_PER_PROCESS)
            if not message:
                return False
            pids = []
            for start in range(0, len(files), FILES_PER_PROCESS):
                pids.append(os.fork())
                if pids[-1] == 0:
                    self._become_program(*files[start : start + FILES_PER_PROCESS])
                    return True
            for file in files:
                os.close(file)
            try:
                reply = self._watch(pids, float(message))
            finally:
                _kill_all(pids)
            self._empty_scratch()
            self._grader.send(json.dumps(reply).encode())

    def _check_confinement(self) -> None:
        """A kernel that refuses must stop the sandbox here, and not look like programs that all crash."""
        if (pid := os.fork()) == 0:
            try:
                self._confinement.enter()
            except OSError as error:
                print(error, file=sys.stderr, flush=True)
                os._exit(1)
            os._exit(0)
        if os.waitpid(pid, 0)[1]:
            sys.exit(1)

    def _become_program(self, job: int, source: int, sink: int) -> None:
        try:
            self._grader.detach()
            os.setsid()
            self._confinement.enter()
            for file, number in ((source, 0), (sink, 1), (self._null, 2), (job, _JOB_FILE)):
                os.dup2(file, number)
            os.closerange(_JOB_FILE + 1, 64)
        except OSError:  # it must neither run unconfined, nor unwind into the supervisor's tidying up
            os._exit(1)

    def _watch(self, pids: list[int], seconds: float) -> dict[str, object]:
        """Wait for the first process to end, or for any to pass a limit. The status is None in the second case."""
        deadline = Deadline(seconds, pids)
        status, timed_out = None, False
        while True:
            quiet = signal.sigtimedwait([signal.SIGCHLD], _POLL_SECONDS) is None
            if ended := os.waitid(os.P_PID, pids[0], os.WEXITED | os.WNOHANG | os.WNOWAIT):
                status = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
                break
            if not quiet and deadline.wall_seconds < _POLL_SECONDS:
                continue
            timed_out = deadline.passed()
            crowded = any(len(threads_of(pid)) > self._setup["threads"] for pid in pids)
            grader_gone = select.select([self._grader], [], [], 0)[0]
            if timed_out or crowded or grader_gone or self._scratch_is_full():
                break
        status = None if self._scratch_is_full() else status
        return {"status": status, "timed_out": timed_out, "seconds": deadline.seconds_used()}

    def _scratch_is_full(self) -> bool:
        names, size = os.listdir(), 0
        for name in names[:_MAX_SCRATCH_FILES]:
            with contextlib.suppress(FileNotFoundError):
                size += os.lstat(name).st_size
        return len(names) > _MAX_SCRATCH_FILES or size > self._setup["output_bytes"]

    def _empty_scratch(self) -> None:
        for entry in list(os.scandir()):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path)
            else:
                os.unlink(entry.path)


def _kill_all(pids: list[int]) -> None:
    """Without the filter a program can fork. Its orphans become this process's children, wherever they moved to."""
    while True:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        pids = _children()


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(name))
    return children
