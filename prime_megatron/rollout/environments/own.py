"""A user's class as the environment. Each instance has a process of its own (host.py)."""

import json
import pickle
import resource
import socket
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from multiprocessing.connection import Connection, Pipe
from typing import Any

from prime_megatron.data.environment_class import KEY, environment_traits
from prime_megatron.data.prompt import Prompt
from prime_megatron.errors import UserError
from prime_megatron.rewards.pool import STARTUP_SECONDS
from prime_megatron.rewards.sandbox.inside.clock import MAX_STRETCH, Deadline
from prime_megatron.rewards.task import Grade
from prime_megatron.rollout.environments import host
from prime_megatron.rollout.environments.interface import EnvironmentFailure, TurnResult
from prime_megatron.settings.rollout import RolloutConfig
from prime_megatron.support.processes import start_helper

_POLL_SECONDS = 0.05
_OPEN_FILES = 1 << 16


class OwnEnvironment:
    """The `Environment` that runs a user's class, in a process for each response."""

    def __init__(self, config: RolloutConfig) -> None:
        self._name, self.seconds = str(config.environment), config.environment_timeout_seconds
        self.workers, self.grades = config.environment_workers or 64, environment_traits(config).grades
        self._numbers = count()
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # each response under way holds a socket
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard % 2**63, _OPEN_FILES)), hard))
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._host = start_helper(host.__name__, theirs.fileno())
        self._control.settimeout(STARTUP_SECONDS)
        try:
            self._control.send(json.dumps([config.environment_class, self.seconds, self.workers]).encode())
            answer = self._control.recv(1 << 16).decode(errors="replace")
        except OSError as error:
            answer = f"{KEY}: importing {self._name} did not end: {error}"
        if answer != "ready":
            self.close()
            raise UserError(answer or f"{KEY}: the process that imports {self._name} died")

    def open(self, prompt: Prompt, seed: int) -> "_Episode":
        return _Episode(self, next(self._numbers), prompt, seed)

    def start_instance(self, number: int) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._control, [b"%d" % number], [theirs.fileno()])
        return ours

    def end_instance(self, number: int) -> None:
        with suppress(OSError):  # the host has gone, and its instances with it
            self._control.send(b"%d" % number)

    def describe(self) -> str:
        return f"{self._name}, in a process for each response (code that it runs is not isolated)"

    def close(self) -> None:
        with self._control, suppress(OSError):  # it is closed already
            self._control.shutdown(socket.SHUT_RDWR)
        try:
            self._host.wait(MAX_STRETCH * (self.seconds + host.EXIT_SECONDS))
        except subprocess.TimeoutExpired:
            self._host.kill()
            self._host.wait()


class _Episode:
    """The `Episode` of a user's class. If it starts in the middle of a response, it gets the earlier turns again."""

    def __init__(self, environment: OwnEnvironment, number: int, prompt: Prompt, seed: int) -> None:
        arguments = {"question": prompt.question, "ground_truth": prompt.ground_truth, "extra_info": prompt.extra_info}
        self._environment, self._number, self._greeting = environment, number, (arguments, seed)
        self._connection: Connection | None = None
        self._pid = self._turns_seen = 0
        self._closed, self._in_use = threading.Event(), threading.Lock()

    def step(self, turns: Sequence[str], is_last: bool, in_thinking: bool = False) -> TurnResult:
        with self._calling():
            return self._catch_up(turns)

    def grade(self, turns: Sequence[str]) -> Grade:
        with self._calling():
            self._catch_up(turns)
            return self._ask(None)

    def close(self) -> None:
        """Have the host close the instance. While a call is under way, its thread does that as it gives up."""
        self._closed.set()
        if not self._in_use.acquire(blocking=False):
            return
        connection, self._connection = self._connection, None
        self._in_use.release()
        if connection:
            with connection:
                self._environment.end_instance(self._number)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            with self._in_use:
                yield
        except (EOFError, OSError, pickle.PicklingError) as error:
            raise EnvironmentFailure("error", f"the environment's process died ({error!r})") from error
        finally:
            if self._closed.is_set():
                self.close()

    def _catch_up(self, turns: Sequence[str]) -> TurnResult:
        """Give the instance the turns that it has not seen, and return its answer to the last."""
        result = TurnResult(None)
        for text in turns[self._turns_seen :]:
            result = self._ask(text)
        self._turns_seen = len(turns)
        return result

    def _ask(self, text: str | None) -> Any:
        """Call the instance's `step` with a text, or its `grade` with None."""
        if self._closed.is_set():
            raise EOFError
        if not self._connection:
            self._connection = self._environment.start_instance(self._number)
            # The host may first wait for other instances to close.
            self._pid = self._receive(self._connection, STARTUP_SECONDS + MAX_STRETCH * self._environment.seconds)
            self._connection.send(self._greeting)
        self._connection.send(text)
        result, error = self._receive(self._connection, self._environment.seconds)
        if error:
            raise EnvironmentFailure("error", error)
        return result

    def _receive(self, connection: Connection, seconds: float) -> Any:
        deadline = Deadline(seconds, [self._pid])
        while not connection.poll(_POLL_SECONDS):
            if self._closed.is_set():
                raise EOFError
            if deadline.passed():
                limit = f"rollout.environment_timeout_seconds ({seconds:g} s)"
                raise EnvironmentFailure("timeout", f"TimeoutError: a call took longer than {limit}")
        return connection.recv()
