"""A user's class as the environment. Each instance has a process of its own (host.py)."""

import os
import pickle
import resource
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from prime_megatron.data.prompt import Prompt
from prime_megatron.errors import UserError
from prime_megatron.rewards.pool import STARTUP_SECONDS
from prime_megatron.rewards.sandbox.inside.clock import Deadline
from prime_megatron.rollout.environments import host
from prime_megatron.rollout.environments.interface import EnvironmentFailure
from prime_megatron.settings.rollout import RolloutConfig
from prime_megatron.support.processes import start_helper

_POLL_SECONDS = 0.05
_OPEN_FILES = 1 << 16


class OwnEnvironment:
    """The `Environment` that runs a user's class, in a process for each response."""

    def __init__(self, config: RolloutConfig) -> None:
        self._reference, self.seconds = str(config.environment), config.environment_timeout_seconds
        self.workers = config.environment_workers or 64
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # each response under way holds a socket
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard % 2**63, _OPEN_FILES)), hard))
        self._control, theirs = socket.socketpair()
        with theirs:
            self._host = start_helper(host.__name__, theirs.fileno())
        self._control.settimeout(STARTUP_SECONDS)
        try:
            self._control.sendall(self._reference.encode())
            answer = self._control.recv(1 << 16).decode(errors="replace")
        except OSError as error:
            answer = f"{host.KEY}: importing {self._reference} did not end: {error}"
        if answer != "ready":
            self.close()
            raise UserError(answer or f"{host.KEY}: the process that imports {self._reference} died")

    def open(self, prompt: Prompt, seed: int) -> "_Instance":
        return _Instance(self, prompt, seed)

    def fork(self) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])
        return ours

    def describe(self) -> str:
        return f"{self._reference}, in a process for each response (code that it runs is not isolated)"

    def close(self) -> None:
        self._control.close()
        self._host.kill()
        self._host.wait()


class _Instance:
    """The `Episode` of a user's class. If it starts in the middle of a response, it gets the earlier turns again."""

    def __init__(self, environment: OwnEnvironment, prompt: Prompt, seed: int) -> None:
        arguments = {"question": prompt.question, "ground_truth": prompt.ground_truth, "extra_info": prompt.extra_info}
        self._environment, self._greeting = environment, (arguments, seed)
        self._connection: Connection | None = None
        self._pid = self._turns_seen = 0
        self._closed, self._in_use = threading.Event(), threading.Lock()

    def step(self, turns: Sequence[str], is_last: bool, in_thinking: bool = False) -> list[str] | None:
        reply = None
        try:
            with self._in_use:
                for text in turns[self._turns_seen :]:
                    reply = self._ask(text)
                self._turns_seen = len(turns)
        except (EOFError, OSError, pickle.PicklingError) as error:
            raise EnvironmentFailure("error", f"the environment's process died ({error!r})") from error
        finally:
            if self._closed.is_set():
                self.close()
        return None if reply is None else [reply]

    def close(self) -> None:
        """End the instance's process. While `step` is running, its thread does that when it returns."""
        self._closed.set()
        if not self._in_use.acquire(blocking=False):
            return
        connection, self._connection = self._connection, None
        self._in_use.release()
        if connection:
            with connection, suppress(ProcessLookupError, PermissionError):
                if self._pid:
                    os.killpg(self._pid, signal.SIGKILL)

    def _ask(self, text: str) -> str | None:
        if self._closed.is_set():
            raise EOFError
        if not self._connection:
            self._connection = self._environment.fork()
            self._pid = self._receive(self._connection, STARTUP_SECONDS)
            self._connection.send(self._greeting)
        self._connection.send(text)
        reply, error = self._receive(self._connection, self._environment.seconds)
        if error:
            raise EnvironmentFailure("error", error)
        return reply

    def _receive(self, connection: Connection, seconds: float) -> Any:
        deadline = Deadline(seconds, [self._pid])
        while not connection.poll(_POLL_SECONDS):
            if self._closed.is_set():
                raise EOFError
            if deadline.passed():
                limit = f"rollout.environment_timeout_seconds ({seconds:g} s)"
                raise EnvironmentFailure("timeout", f"TimeoutError: a call took longer than {limit}")
        return connection.recv()
