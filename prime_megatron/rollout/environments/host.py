"""The processes of a user's environment, the other end of own.py.

The host imports the class once, and forks for each response. So an instance can hang or crash and harm no other.
"""

import inspect
import os
import random
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from prime_megatron.errors import UserError
from prime_megatron.support import user_code
from prime_megatron.support.processes import follow_parent

KEY = "rollout.environment"
MAX_REPLY_CHARACTERS = 1 << 24
_MAX_ERROR_CHARACTERS = 4000


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    follow_parent(int(sys.argv[2]))
    del sys.argv[1:]
    reference = control.recv(1 << 16).decode()
    try:
        found = user_code.load(KEY, reference)
        if not (isinstance(found, type) and callable(getattr(found, "step", None))):
            raise UserError(f"{KEY}: {reference} must be a class with a method step(text)")
        create = user_code.NamedCall(f"{KEY} ({reference})", found, ("question", "ground_truth", "extra_info"))
    except UserError as error:
        control.sendall(str(error).encode(errors="replace")[:_MAX_ERROR_CHARACTERS])
        return
    control.sendall(b"ready")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    while files := socket.recv_fds(control, 1, 1)[1]:
        host = os.getpid()
        if not os.fork():
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.setsid()
                follow_parent(host)
                os.set_inheritable(files[0], False)
                _serve(Connection(files[0]), create)
            finally:
                os._exit(0)
        os.close(files[0])


def _serve(connection: Connection, create: user_code.NamedCall) -> None:
    connection.send(os.getpid())
    (arguments, seed), instance = connection.recv(), None
    # So that an instance which is made again, and given the same turns, draws the same numbers.
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    while True:
        text = connection.recv()
        try:
            if instance is None:
                instance = create.function(**{name: arguments[name] for name in create.names})
            answer: tuple[str | None, str | None] = _checked(instance.step(text)), None
        except (Exception, SystemExit):  # noqa: BLE001 - the user's code, whose failure the trainer counts and shows
            answer = None, traceback.format_exc()[-_MAX_ERROR_CHARACTERS:]
        sys.stdout.flush()
        connection.send(answer)


def _checked(reply: Any) -> str | None:
    if inspect.iscoroutine(reply):
        import asyncio

        reply = asyncio.run(reply)
    if reply is None:
        return None
    if not isinstance(reply, str):
        raise TypeError(f"step must return text or None, and gave {reply!r:.200}")
    if len(reply) > MAX_REPLY_CHARACTERS:
        raise ValueError(f"step gave {len(reply):,} characters; the limit is {MAX_REPLY_CHARACTERS:,}")
    return reply.encode(errors="replace").decode()
