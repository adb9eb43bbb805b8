"""The grader's handle on a sandbox.

A sandbox is one long-lived supervisor (inside/supervisor.py) that forks a confined process for each test. Programs,
inputs and outputs travel as open in-memory files, so nothing of one test is left in the memory that the next inherits.
"""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from prime_megatron.rewards.sandbox import launch
from prime_megatron.rewards.sandbox.inside.confine import landlock_version
from prime_megatron.rewards.sandbox.inside.protocol import SCRIPT_ENDED, SCRIPT_UNUSABLE, Setup
from prime_megatron.rewards.sandbox.syscalls import compile_filter

_REPLY_SECONDS = 120


class SandboxError(RuntimeError):
    """The sandbox or the problem's test script is at fault, and not the program."""


@dataclass(frozen=True)
class Limits:
    test_seconds: float
    script_seconds: float
    memory_bytes: int
    output_bytes: int
    threads: int


@dataclass(frozen=True)
class Execution:
    finished: bool
    """Whether the program ended well, within every limit."""
    timed_out: bool
    seconds: float
    output: str


@contextlib.contextmanager
def _memory_file(text: str = "") -> Iterator[int]:
    with open(os.memfd_create("sandbox"), "w+b") as file:
        file.write(text.encode(errors="replace"))
        file.seek(0)
        yield file.fileno()


def _read(file: int) -> str:
    return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")


class Sandbox:
    """A sandbox that runs one program at a time. `tier` is `bubblewrap`, `seccomp` or `none`."""

    def __init__(self, tier: str, limits: Limits) -> None:
        self._limits = limits
        self._resources = contextlib.ExitStack()
        try:
            self._start(tier)
        except OSError as error:
            self.close()
            raise SandboxError(str(error)) from error
        self._reply(0)

    def _start(self, tier: str) -> None:
        landlock = tier != "none" and landlock_version() > 0
        seccomp = b"" if tier == "none" else compile_filter(may_write=landlock or tier == "bubblewrap")
        scratch = launch.BUBBLEWRAP_SCRATCH
        if tier != "bubblewrap":  # the supervisor makes it and removes it, so it goes even if this process is killed
            scratch = os.path.join(tempfile.gettempdir(), f"prime-megatron-{os.urandom(8).hex()}")
        setup = Setup(
            scratch=scratch,
            make_scratch=tier != "bubblewrap",
            site_packages=launch.site_packages(),
            readable=launch.readable_paths() if landlock else None,
            seccomp=seccomp.hex(),
            memory_bytes=self._limits.memory_bytes,
            output_bytes=self._limits.output_bytes,
            threads=self._limits.threads,
        )
        self._errors = self._resources.enter_context(_memory_file())
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(self._socket.close)
            self._process = subprocess.Popen(
                launch.command(tier, json.dumps(setup)),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                env=launch.environment(scratch),
                cwd="/",
                start_new_session=True,
            )
            on_failure.pop_all()
        self._resources.callback(self._stop)

    def _stop(self) -> None:
        self._socket.close()  # on which the supervisor kills what is running, tidies up and leaves
        try:
            self._process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run_program(self, code: str, stdin: str, preamble: str = "") -> Execution:
        """Run a program on `stdin`. The output is what it prints."""
        return self._run_alone({"kind": "program", "code": code, "preamble": preamble}, stdin.replace("\r\n", "\n"))

    def run_cell(self, code: str) -> Execution:
        """Run code as a notebook's cell. The output is what it prints and raises, and its last expression's value."""
        return self._run_alone({"kind": "cell", "code": code}, keep_output=True)

    def run_call(self, code: str, name: str, arguments: Sequence[Any], preamble: str = "") -> Execution:
        """Call a function of the program. The output is what it returns, as JSON."""
        return self._run_alone({"kind": "call", "code": code, "preamble": preamble, "name": name, "args": arguments})

    def run_script(self, code: str, script: str, entry_point: str | None, preamble: str) -> Execution:
        """Run a test script in a process of its own, which calls the program over a socket. Finished means passed."""
        shared = {"preamble": preamble, "entry_point": entry_point}
        script_end, program_end = socket.socketpair()
        with (
            script_end,
            program_end,
            _memory_file(json.dumps({"kind": "check", "script": script, **shared})) as script_job,
            _memory_file(json.dumps({"kind": "serve", "code": code, **shared})) as program_job,
            _memory_file() as complaint,
        ):
            files = [script_job, script_end.fileno(), complaint, program_job, *[program_end.fileno()] * 2]
            self._send(self._limits.script_seconds, files)
            script_end.close()  # or the script would not see the program die
            program_end.close()
            reply = self._reply(self._limits.script_seconds)
            if reply["status"] == SCRIPT_UNUSABLE:
                raise SandboxError(f"the problem's test script cannot be used: {_read(complaint)}")
        return Execution(reply["status"] == SCRIPT_ENDED, reply["timed_out"], reply["seconds"], "")

    def _run_alone(self, job: dict[str, Any], stdin: str = "", keep_output: bool = False) -> Execution:
        with _memory_file(json.dumps(job)) as job_file, _memory_file(stdin) as source, _memory_file() as sink:
            self._send(self._limits.test_seconds, [job_file, source, sink])
            reply = self._reply(self._limits.test_seconds)
            finished = reply["status"] == 0 and os.fstat(sink).st_size <= self._limits.output_bytes
            return Execution(
                finished, reply["timed_out"], reply["seconds"], _read(sink) if finished or keep_output else ""
            )

    def _send(self, seconds: float, files: list[int]) -> None:
        socket.send_fds(self._socket, [str(seconds).encode()], files)

    def _reply(self, seconds: float) -> dict[str, Any]:
        self._socket.settimeout(_REPLY_SECONDS + 4 * seconds)
        with contextlib.suppress(TimeoutError, ConnectionError):
            if message := self._socket.recv(4096):
                return json.loads(message)
        self._stop()
        cause = _read(self._errors).strip().rpartition("\n")[2] or f"exit status {self._process.returncode}"
        self.close()
        raise SandboxError(f"the sandbox stopped: {cause}")
