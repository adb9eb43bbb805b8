"""The processes of a user's environment, the other end of own.py.

The host imports the class once and forks a supervisor, which forks an instance (instance.py) for each response. So an
instance can hang or crash and harm no other. All three adopt orphans, and end their descendants before they exit. The
supervisor runs none of the user's code, so any child of its that is no instance was left behind by one.

When the control socket closes, as it also does if the trainer is killed, every instance is closed in order.
"""

import gc
import importlib
import inspect
import json
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from prime_megatron.data.environment_class import KEY, load_class
from prime_megatron.errors import UserError
from prime_megatron.rewards.sandbox.inside.clock import Deadline
from prime_megatron.rollout.environments.instance import END_SIGNAL, Instance
from prime_megatron.support.process_tree import adopt_orphans, end_descendants, take_descendants_along
from prime_megatron.support.processes import follow_parent
from prime_megatron.support.user_code import NamedCall

EXIT_SECONDS = 10
"""The time that the threads and exit handlers of the user's module get, once all instances have ended."""
_POLL_SECONDS = 0.05
_LEFT_NOTHING = 86  # the exit code of a process that has ended its descendants
_MAX_ERROR_CHARACTERS = 4000


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    take_descendants_along(int(sys.argv[2]))
    del sys.argv[1:]
    reference, close_seconds, max_closing = json.loads(control.recv(1 << 16))
    try:
        create = load_class(reference)
    except UserError as error:
        control.send(str(error).encode(errors="replace")[:_MAX_ERROR_CHARACTERS])
    else:
        if any(
            inspect.iscoroutinefunction(getattr(create.function, name, None)) for name in ("step", "grade", "close")
        ):
            importlib.import_module("asyncio")  # once, and not in every instance
        signal.signal(signal.SIGHUP, lambda *_: control.shutdown(socket.SHUT_RD))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.waitpid(_fork(lambda: _InstanceSupervisor(control, create, close_seconds, max_closing).run()), 0)
    signal.alarm(EXIT_SECONDS)


def _fork(work: Callable[[], None]) -> int:
    """Do `work` in a new process, which then ends its descendants and exits. Return its id."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    code = 1
    try:
        adopt_orphans()
        work()
        end_descendants()
        sys.stdout.flush()
        code = _LEFT_NOTHING
    except Exception:  # noqa: BLE001 - a forked process must never return into its parent's code
        traceback.print_exc()
    finally:
        os._exit(code)


class _InstanceSupervisor:
    """Starts and ends instances. The trainer sends an instance's number: with a socket to start it, alone to end it."""

    def __init__(self, control: socket.socket, create: NamedCall, close_seconds: float, max_closing: int) -> None:
        self._control, self._create = control, create
        self._close_seconds, self._max_closing = close_seconds, max_closing
        self._waiting: dict[int, int] = {}  # the socket of each instance that has yet to start, by its number
        self._running: dict[int, int] = {}  # the number of each instance, by its process id
        self._closing: dict[int, Deadline] = {}  # by process id
        self._is_open = True
        # Whichever process reads this pipe's only byte prints its warning, so that thousands print one.
        self._first_warning, writer = os.pipe()
        os.write(writer, b"!")
        os.close(writer)

    def run(self) -> None:
        gc.freeze()  # an instance's collections would otherwise copy all the pages that it shares
        poller = select.poll()
        poller.register(self._control, select.POLLIN)
        self._control.send(b"ready")
        while self._is_open or self._closing:
            if poller.poll(1 if self._waiting else 1000 * _POLL_SECONDS):  # in milliseconds
                self._receive()
                if not self._is_open:
                    poller.unregister(self._control)
            self._reap()
            self._kill_overdue()
            while self._waiting and len(self._closing) < self._max_closing:
                self._start(next(iter(self._waiting)))

    def _receive(self) -> None:
        message, files = b"", list[int]()
        with suppress(ConnectionResetError):
            message, files, *_ = socket.recv_fds(self._control, 32, 1)
        if files:
            self._waiting[int(message)] = files[0]
        elif message:
            self._end(int(message))
        else:
            self._is_open = False
            for number in [*self._waiting, *self._running.values()]:
                self._end(number)

    def _start(self, number: int) -> None:
        file, supervisor = self._waiting.pop(number), os.getpid()

        def serve() -> None:
            self._control.close()
            for other in self._waiting.values():
                os.close(other)
            for each in (signal.SIGHUP, signal.SIGALRM):
                signal.signal(each, signal.SIG_DFL)
            os.setsid()
            follow_parent(supervisor)
            os.set_inheritable(file, False)
            Instance(Connection(file), self._create, self._warn).run()

        self._running[_fork(serve)] = number
        os.close(file)

    def _end(self, number: int) -> None:
        if number in self._waiting:
            os.close(self._waiting.pop(number))
        for pid in [pid for pid, each in self._running.items() if each == number]:
            del self._running[pid]
            self._closing[pid] = Deadline(self._close_seconds, [pid])
            os.kill(pid, END_SIGNAL)

    def _reap(self) -> None:
        """Collect the instances that have exited, and end the processes of any that crashed or was killed."""
        has_orphans = False
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                self._running.pop(pid, None)
                self._closing.pop(pid, None)
                has_orphans |= os.waitstatus_to_exitcode(status) != _LEFT_NOTHING
        if has_orphans:
            end_descendants(spared=self._running.keys() | self._closing.keys())

    def _kill_overdue(self) -> None:
        for pid, deadline in self._closing.items():
            if deadline.wall_seconds > _POLL_SECONDS and deadline.passed():
                os.kill(pid, signal.SIGKILL)
                limit = f"rollout.environment_timeout_seconds ({self._close_seconds:g} s)"
                self._warn(f"an instance was killed, since it had not closed within {limit}.")

    def _warn(self, message: str) -> None:
        if os.read(self._first_warning, 1):
            with suppress(OSError):  # whatever read the killed trainer's output may have gone too
                print(f"Warning: {KEY}: {message}\nLater failures to close are not shown.", file=sys.stderr, flush=True)
