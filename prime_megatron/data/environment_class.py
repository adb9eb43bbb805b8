"""The class that `rollout.environment` names: loading it, and finding out what it declares.

Importing it runs a user's code, so only helper processes do that, and this module is quick for them to import.
"""

import json
import os
import signal
import socket
import sys
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from prime_megatron.data.chat.messages import read_tools
from prime_megatron.errors import UserError
from prime_megatron.support import user_code
from prime_megatron.support.process_tree import take_descendants_along
from prime_megatron.support.processes import start_helper

if TYPE_CHECKING:
    from prime_megatron.settings.rollout import RolloutConfig

KEY = "rollout.environment"
MAX_TOOL_CHARACTERS = 1 << 20
_IMPORT_SECONDS, _EXIT_SECONDS = 300, 10


class EnvironmentTraits(NamedTuple):
    """What a run needs to know of its environment's class before any instance exists."""

    grades: bool = False
    """Whether the class has `grade()`, which replaces the grader."""
    tools: tuple[dict[str, Any], ...] = ()
    """The class's `tools`, as JSON schemas in OpenAI's form."""


def environment_traits(rollout: "RolloutConfig") -> EnvironmentTraits:
    """Return the traits of the run's environment class, or the defaults if it has none. The result is cached."""
    if (reference := rollout.environment_class) is None:
        return EnvironmentTraits()
    path = user_code.file_of(reference)
    return _ask_helper(reference, os.getcwd(), path.stat().st_mtime_ns if path and path.is_file() else None)


def load_class(reference: str) -> user_code.NamedCall:
    """Import and check an environment's class, in this process."""
    found = user_code.load(KEY, reference)
    if not (isinstance(found, type) and callable(getattr(found, "step", None))):
        raise UserError(f"{KEY}: {reference} must be a class with a method step(text)")
    return user_code.NamedCall(f"{KEY} ({reference})", found, ("question", "ground_truth", "extra_info"))


def _traits_of(reference: str) -> EnvironmentTraits:
    found = load_class(reference).function
    declared = getattr(found, "tools", None)
    try:
        text = json.dumps(declared, allow_nan=False)
        tools = read_tools(json.loads(text))
    except (TypeError, ValueError):
        tools = None
    if tools is None:
        raise UserError(
            f"{KEY}: the class attribute `tools` of {reference} must be a list of JSON schemas, each with a name, and "
            f"is {declared!r:.200}. If it is not meant for the prompt, rename it"
        )
    if len(text) > MAX_TOOL_CHARACTERS:
        raise UserError(f"{KEY}: the tools of {reference} take over {MAX_TOOL_CHARACTERS:,} characters as JSON")
    return EnvironmentTraits(callable(getattr(found, "grade", None)), tuple(tools))


@cache
def _ask_helper(reference: str, folder: str, version: int | None) -> EnvironmentTraits:
    """Have a helper process import the class. The working `folder` and the file's `version` only key the cache."""
    ours, theirs = socket.socketpair()
    with theirs:
        helper = start_helper(__name__, theirs.fileno())
    ours.settimeout(_IMPORT_SECONDS)
    try:
        with ours, ours.makefile("rb") as lines:
            ours.sendall(reference.encode())
            line = lines.readline()
    except BaseException as error:
        helper.send_signal(signal.SIGHUP)
        if isinstance(error, OSError):
            raise UserError(f"{KEY}: importing {reference} did not end: {error}") from error
        raise
    helper.wait()
    if not line:
        raise UserError(f"{KEY}: the process that imports {reference} died")
    if isinstance(answer := json.loads(line), str):
        raise UserError(answer)
    return EnvironmentTraits(answer[0], tuple(answer[1]))


def main() -> None:
    """Run the helper of `_ask_helper`, which answers with a line of JSON: the traits, or the text of an error."""
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    take_descendants_along(int(sys.argv[2]))
    del sys.argv[1:]
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the command's own output may be JSON
    answer: EnvironmentTraits | str
    try:
        answer = _traits_of(connection.recv(1 << 16).decode())
    except UserError as error:
        answer = str(error)
    connection.sendall(json.dumps(answer).encode() + b"\n")
    signal.alarm(_EXIT_SECONDS)  # the user's threads or exit handlers may never end
