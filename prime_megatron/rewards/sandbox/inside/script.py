"""An assert script and the solution that it tests, each in a process of its own.

In one process, a solution could read the expected values, return something that equals everything, replace the
script's helpers, or exit with success. Here the script holds stand-ins that call the solution and copy its results.
"""

import ast
import builtins
import importlib
import json
import operator
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from .protocol import SCRIPT_ENDED, SCRIPT_UNUSABLE
from .values import Codec

_FAILED = 1

# There is no comparison among these: a stand-in equals only itself.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": operator.call,
    "getattr": getattr,
    "setattr": setattr,
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "iter": iter,
    "next": next,
    "len": len,
    "bool": bool,
    "str": str,
    "repr": repr,
}


class _Channel:
    def __init__(self, file: int) -> None:
        self._reader = open(file, "rb", closefd=False)  # noqa: SIM115
        self._writer = open(file, "wb", closefd=False)  # noqa: SIM115

    def send(self, message: Any) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")
        self._writer.flush()

    def receive(self) -> Any:
        return json.loads(self._reader.readline())


def _defined_in(names: dict[str, Any]) -> dict[str, Any]:
    """The functions and classes that the code run in `names` wrote itself, as against imported."""
    return {key: value for key, value in names.items() if getattr(value, "__module__", None) == names["__name__"]}


def _classes(names: dict[str, Any]) -> dict[str, type]:
    """A preamble's `Solution` is a stub, and not a kind of data."""
    return {key: value for key, value in _defined_in(names).items() if isinstance(value, type) and key != "Solution"}


def serve(job: dict[str, Any], names: dict[str, Any], file: int) -> None:
    """The solution's side: run it, then answer the script until killed."""
    channel = _Channel(file)
    exec(job["preamble"], names)
    kept: dict[int, Any] = {}

    def export(item: Any) -> int:
        kept[id(item)] = item
        return id(item)

    codec = Codec(_classes(names), export, kept.__getitem__)
    before = dict(names)
    exec(job["code"], names)
    new = {key: value for key, value in names.items() if key not in before or before[key] is not value}
    modules = {key: value.__name__ for key, value in new.items() if isinstance(value, ModuleType)}
    channel.send({"names": [key for key in new if key not in modules], "modules": modules})

    operations = {**_OPERATIONS, "evaluate": lambda expression: eval(expression, names)}
    while True:
        (operation, arguments, keywords), known = codec.decode(channel.receive())
        try:
            reply = {"value": codec.encode(operations[operation](*arguments, **keywords), known)[0]}
        except Exception as error:  # noqa: BLE001 - the script may be testing for it
            kind = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
            reply = {"raised": kind.__name__, "message": str(error)}  # type: ignore[dict-item]
        channel.send(reply)


class _Solution:
    """The script's view of the other process. Nothing that comes from there is trusted."""

    def __init__(self, file: int, classes: dict[str, type], unusable: Callable[[str], NoReturn]) -> None:
        self._channel = _Channel(file)
        self._unusable = unusable
        self._stand_ins: dict[int, Any] = {}
        self._handles: dict[int, int] = {}
        self._codec = Codec(classes, self._export, self._resolve)
        forwarders = {f"__{name}__": self._forwarder(name) for name in _OPERATIONS}
        self._stand_in = type("StandIn", (), forwarders)
        self.greeting = self._channel.receive()

    def _forwarder(self, operation: str) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self.ask(operation, arguments, keywords)

    def _export(self, item: Any) -> int:
        if id(item) not in self._handles:
            self._unusable(f"it passes a {type(item).__name__} to the solution, which can only be given data")
        return self._handles[id(item)]

    def _resolve(self, handle: int) -> Any:
        if handle not in self._stand_ins:
            self._stand_ins[handle] = self._stand_in()
            self._handles[id(self._stand_ins[handle])] = handle
        return self._stand_ins[handle]

    def ask(self, operation: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        request, known = self._codec.encode((operation, arguments, keywords))
        try:
            self._channel.send(request)
            reply = self._channel.receive()
            if "value" in reply:
                return self._codec.decode(reply["value"], known)[0]
            kind = getattr(builtins, reply["raised"])
            # SystemExit would end the script early, and a stray StopIteration would end its loop over `map`.
            if not issubclass(kind, Exception) or (kind is StopIteration and operation != "next"):
                kind = RuntimeError
            error = kind.__new__(kind)
            error.args = (str(reply["message"]),)
        except Exception:  # noqa: BLE001 - the solution died or broke the protocol, which the script must not catch
            os._exit(_FAILED)
        raise error


def check(job: dict[str, Any], names: dict[str, Any], file: int, complaints: int) -> int:
    """The script's side. Returns the exit status."""

    def unusable(reason: str) -> NoReturn:
        os.write(complaints, reason.encode(errors="replace"))
        os._exit(SCRIPT_UNUSABLE)

    entry_point = job["entry_point"]
    try:
        exec(job["preamble"], names)
        statements = ast.parse(job["script"]).body
    except Exception as error:  # noqa: BLE001 - the problem's own code, before any solution takes part
        unusable(f"{type(error).__name__}: {error}")

    def run(part: list[ast.stmt]) -> None:
        exec(compile(ast.Module(part, []), "<test>", "exec"), names)

    try:
        solution = _Solution(file, _classes(names), unusable)
        _borrow_names(solution, names, job["script"], entry_point)
        run(statements[:-1])
        try:
            run(statements[-1:])
        except SystemExit as end:  # from unittest.main(), as the last statement
            if end.code:
                raise
        if entry_point:
            if "check" not in names:
                unusable("it has an entry_point, but defines no check(candidate)")
            names["check"](solution.ask("evaluate", (entry_point,), {}))
    except ModuleNotFoundError as error:
        if error.name is None:  # relayed from the solution
            return _FAILED
        unusable(str(error))
    except BaseException:  # noqa: BLE001 - however it stopped, it did not reach its end
        return _FAILED
    return SCRIPT_ENDED


def _borrow_names(solution: _Solution, names: dict[str, Any], script: str, entry_point: str | None) -> None:
    """Give the script those of the solution's names that it uses, but never in place of a builtin or its helpers."""
    used = {node.id for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Name)}
    modules = {key for key, value in names.items() if isinstance(value, ModuleType)}
    protected = {*vars(builtins), *modules, *(names if entry_point else _defined_in(names))} - {entry_point, "Solution"}
    for name in sorted(used - protected):
        if name in solution.greeting["names"]:
            names[name] = solution.ask("evaluate", (name,), {})
        elif solution.greeting["modules"].get(name) == name and name in sys.stdlib_module_names:
            names[name] = importlib.import_module(name)
