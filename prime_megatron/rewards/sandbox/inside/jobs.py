"""What a confined process does: run a program, call one of its functions, or take one side of a test script."""

import ast
import builtins
import importlib
import json
import linecache
import os
import random
import re
import site
import sys
import traceback
from types import ModuleType
from typing import Any

from . import remote, script

# Function-style problems come from judges that import these for the solution.
_JUDGE_MODULES = (
    "bisect",
    "collections",
    "copy",
    "functools",
    "heapq",
    "itertools",
    "math",
    "operator",
    "random",
    "re",
    "string",
    "sys",
    "typing",
)
_JUDGE_STAR_IMPORTS = ("typing", "bisect", "collections", "functools", "heapq", "itertools", "math")
_RECURSION_LIMIT = 100_000
_CELL = "program.py"

_judge_names: dict[str, Any] = {}


def prepare() -> None:
    """Work that the supervisor does once for all its children."""
    site.setquit()
    for name in _JUDGE_STAR_IMPORTS:
        exec(f"from {name} import *", _judge_names)
    for name in ("__builtins__", *vars(builtins)):  # math.pow must not hide pow
        _judge_names.pop(name, None)
    _judge_names.update({name: importlib.import_module(name) for name in _JUDGE_MODULES})


def run(job_file: int) -> None:
    with open(job_file, "rb") as file:
        job = json.load(file)
    sys.argv[:] = ["solution.py"]
    sys.setrecursionlimit(_RECURSION_LIMIT)
    random.seed(0)
    if job["kind"] == "program":
        _open_standard_streams()
        names = _new_module("__main__")
        exec(job["preamble"], names)
        exec(job["code"], names)
        return

    if job["kind"] == "cell":
        os.dup2(1, 2)
        _open_standard_streams()
        _run_cell(job["code"])
        return

    # The input and the output are the harness's. What the code prints is thrown away, and it has nothing to read.
    source, sink = os.dup(0), os.dup(1)
    os.dup2(2, 0)
    os.dup2(2, 1)
    _open_standard_streams()
    # Not __main__ for a solution: a demonstration under its main guard is no part of the answer.
    names = _new_module("__main__" if job["kind"] == "check" else "solution")
    names.update(_judge_names)
    if job["kind"] == "check":
        os._exit(script.check(job, names, source, sink))
    elif job["kind"] == "serve":
        remote.serve(job, names, source)
    else:
        with open(sink, "w") as file:
            file.write(json.dumps(_call(job, names), default=_as_data))
    os._exit(0)


def _run_cell(code: str) -> None:
    """As a notebook would: the value of a last expression is printed, and so is an error."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # a time-out keeps what was printed
    sys.stderr, names = sys.stdout, _new_module("__main__")
    linecache.cache[_CELL] = len(code), None, code.splitlines(keepends=True), _CELL
    try:
        statements = ast.parse(code, _CELL).body
        cut = len(statements) - isinstance(statements[-1], ast.Expr) if statements else 0
        exec(compile(ast.Module(statements[:cut], []), _CELL, "exec"), names)
        for last in statements[cut:]:
            exec(compile(ast.Interactive([last]), _CELL, "single"), names)
    except SystemExit:
        pass
    except BaseException as error:  # noqa: BLE001 - the model's own code, and the error is its reply
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if frame.filename == _CELL]
        print("".join(report.format(chain=False)), end="")
    sys.stdout.flush()


def _open_standard_streams() -> None:
    """Those that the interpreter made at start-up remember what kind of file the supervisor had."""
    for name, number, mode in (("stdin", 0, "r"), ("stdout", 1, "w"), ("stderr", 2, "w")):
        stream = open(number, mode, encoding="utf-8", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _new_module(name: str) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)
    return vars(module)


def _call(job: dict[str, Any], names: dict[str, Any]) -> Any:
    exec(job["preamble"], names)
    exec(job["code"], names)
    name = job["name"]
    function = getattr(names["Solution"](), name) if hasattr(names.get("Solution"), name) else names[name]
    return function(*map(_with_integer_keys, job["args"]))


def _with_integer_keys(argument: Any) -> Any:
    """Storing the tests as JSON turned integer keys into strings."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]*", key) for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _as_data(value: Any) -> Any:
    """For results that JSON has no form of: numpy's values, sets, fractions, and iterables such as a deque or a map."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value)
    return float(value) if hasattr(value, "__float__") else list(value)
