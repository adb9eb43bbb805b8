"""The process of one instance of a user's environment: it makes the instance, calls it, and closes it."""

import gc
import inspect
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from prime_megatron.rewards.function import grade_of
from prime_megatron.rollout.environments.interface import TurnResult
from prime_megatron.support.user_code import NamedCall

if TYPE_CHECKING:
    import asyncio

END_SIGNAL = signal.SIGUSR2
"""Tells an instance's process that its response has ended, which interrupts a call that is under way."""
MAX_REPLY_CHARACTERS = 1 << 24
MAX_REWARD = 1e30
_MAX_ERROR_CHARACTERS = 4000


class _Ended(KeyboardInterrupt):
    """Raised where the user's code is when its response ends. asyncio lets a KeyboardInterrupt through."""


class Instance:
    """Serves one response. A request is a turn's text for `step`, or None for `grade`."""

    def __init__(self, connection: Connection, create: NamedCall, warn: Callable[[str], None]) -> None:
        self._connection, self._create, self._warn = connection, create, warn
        self._object: Any = None
        self._runner: asyncio.Runner | None = None
        self._has_ended = self._may_interrupt = False

    def run(self) -> None:
        """Answer requests until the response ends, and then close the user's object."""
        signal.signal(END_SIGNAL, self._on_end)
        with suppress(_Ended, EOFError, ConnectionError):
            self._serve()
        try:
            if callable(close := getattr(self._object, "close", None)):
                self._result_of(close())
        except BaseException:  # noqa: BLE001 - the user's code; the response has its result already
            self._warn(f"close() failed:\n{_last_error()}")
        # Finalizers run now, such as those of temporary folders, since the process ends without exit handlers.
        self._object = close = None
        gc.collect()
        if self._runner:
            self._runner.close()

    def _serve(self) -> None:
        self._connection.send(os.getpid())
        with self._interruptible():
            arguments, seed = self._connection.recv()
        # So that an instance which is made again, and given the same turns, draws the same numbers.
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed % 2**32)
        while True:
            with self._interruptible():
                if self._runner:  # the loop runs between turns too, or a server's pings would go unanswered
                    self._result_of(self._next_request())
                text = self._connection.recv()
            answer = self._answer(text, arguments)
            with self._interruptible():
                sys.stdout.flush()
                self._connection.send(answer)

    async def _next_request(self) -> None:
        """Wait in the event loop until there is a request to read."""
        import asyncio

        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._connection, arrived.set)
        try:
            await arrived.wait()
        finally:
            loop.remove_reader(self._connection)

    def _answer(self, text: str | None, arguments: Mapping[str, Any]) -> tuple[Any, str | None]:
        """Return a request's result, or else the traceback of its failure."""
        try:
            if self._object is None:  # this is never interrupted, since half an object cannot be closed
                self._object = self._create.function(**{name: arguments[name] for name in self._create.names})
            with self._interruptible():
                result = self._result_of(self._object.grade() if text is None else self._object.step(text))
            return (grade_of(result, "grade()") if text is None else read_step(result)), None
        except _Ended:
            raise
        except BaseException:  # noqa: BLE001 - the user's code, whose failure the trainer counts and shows
            return None, _last_error()

    def _result_of(self, returned: Any) -> Any:
        """Await what an async method returned, in the one event loop that this instance has."""
        if not inspect.isawaitable(returned):
            return returned
        import asyncio

        self._runner = self._runner or asyncio.Runner()
        loop = self._runner.get_loop()
        task = asyncio.ensure_future(returned, loop=loop)
        try:
            return loop.run_until_complete(task)
        finally:
            if task.cancel():  # it was interrupted, and releases what it holds before close() runs
                loop.run_until_complete(asyncio.wait([task]))

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        self._may_interrupt = True
        try:
            if self._has_ended:
                raise _Ended
            yield
        finally:
            self._may_interrupt = False

    def _on_end(self, *_: object) -> None:
        self._has_ended = True
        if self._may_interrupt:
            self._may_interrupt = False
            raise _Ended


def read_step(result: Any) -> TurnResult:
    """Check what `step` returned: text, None, or a dict with `reply` and perhaps `reward`."""
    if not isinstance(result, Mapping):
        if not isinstance(result, str | None):
            raise TypeError(f"step must return text or None, or a dict with reply and reward, and gave {result!r:.200}")
        result = {"reply": result}
    if "reply" not in result or result.keys() - {"reply", "reward"}:
        raise ValueError(
            "the dict that step returns must have the key 'reply' (None ends the response), may have 'reward', and "
            f"takes no other; it has {list(result)!r:.200}"
        )
    reply, reward = result["reply"], result.get("reward")
    if not isinstance(reply, str | None):
        raise TypeError(f"step's reply must be text or None, and is {reply!r:.200}")
    if reply and len(reply) > MAX_REPLY_CHARACTERS:
        raise ValueError(f"step gave {len(reply):,} characters; the limit is {MAX_REPLY_CHARACTERS:,}")
    if reward is not None:
        is_number = hasattr(reward, "__float__") and not isinstance(reward, str) and getattr(reward, "shape", ()) == ()
        if not (is_number and abs(float(reward)) <= MAX_REWARD):
            raise ValueError(f"step's reward must be a finite number within ±{MAX_REWARD:g}, and is {reward!r:.200}")
        reward = float(reward)
    return TurnResult(None if reply is None else [reply.encode(errors="replace").decode()], reward)


def _last_error() -> str:
    return traceback.format_exc()[-_MAX_ERROR_CHARACTERS:]
