"""Runs a problem's test script against a solution in another process: plain asserts, `check`, unittest or pytest."""

import ast
import builtins
import importlib
import os
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from .protocol import SCRIPT_ENDED, SCRIPT_UNUSABLE
from .remote import FAILED, Solution, data_classes, defined_in

Unusable = Callable[[str], NoReturn]


def check(job: dict[str, Any], names: dict[str, Any], file: int, complaints: int) -> int:
    """Run a problem's test script, and return its process's exit status."""

    def unusable(reason: str) -> NoReturn:
        os.write(complaints, reason.encode(errors="replace"))
        os._exit(SCRIPT_UNUSABLE)

    entry_point = job["entry_point"]
    try:
        exec(job["preamble"], names)
        tree = ast.fix_missing_locations(_WithoutRunners().visit(ast.parse(job["script"])))
    except Exception as error:  # noqa: BLE001 - the problem's own code, before any solution takes part
        unusable(f"{type(error).__name__}: {error}")
    called = {getattr(node.func, "id", None) for node in ast.walk(tree) if isinstance(node, ast.Call)}

    def run(part: list[ast.stmt]) -> None:
        exec(compile(ast.Module(part, []), "<test>", "exec"), names)

    try:
        solution = Solution(file, data_classes(names), unusable)
        sys.modules["solution"] = _as_module(solution)
        _borrow_names(solution, names, tree, entry_point)
        run(tree.body[:-1])
        try:
            run(tree.body[-1:])
        except SystemExit as end:  # as in sys.exit(main())
            if end.code:
                raise
        own = {key: value for key, value in names.items() if not solution.owns(value)}
        if entry_point and "check" not in own and not _has_tests(own):
            unusable("it has an entry_point, but defines no check(candidate)")
        if "check" in own and (entry_point or "check" not in called):
            candidate = [solution.evaluate(entry_point or solution.greeting["main"])]
            own["check"](*candidate[: own["check"].__code__.co_argcount])
        uncalled = {key: value for key, value in own.items() if not (key.startswith("test") and key in called)}
        if _has_tests(uncalled) and not _pytest_passes(uncalled, unusable):
            return FAILED
    except ModuleNotFoundError as error:
        if error.name is None:  # relayed from the solution
            return FAILED
        unusable(str(error))
    except BaseException:  # noqa: BLE001 - however it stopped, it did not reach its end
        return FAILED
    if not solution.was_used:
        unusable("it never calls the solution, so any program would pass")
    return SCRIPT_ENDED


class _WithoutRunners(ast.NodeTransformer):
    """`unittest.main()` and `pytest.main()` become 0: the tests run afterwards, whether or not a script starts them."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_runner = ast.unparse(node.func) in ("unittest.main", "pytest.main")
        return ast.Constant(0) if is_runner else self.generic_visit(node)


def _as_module(solution: Solution) -> ModuleType:
    def fetch(name: str) -> Any:
        if name in solution.greeting["names"]:
            return solution.evaluate(name)
        if solution.greeting["modules"].get(name) == name and name in sys.stdlib_module_names:
            return importlib.import_module(name)
        raise AttributeError(name)

    module = ModuleType("solution")
    # `import *` brings nothing, since it must not replace a builtin. `_borrow_names` has given what the script uses.
    vars(module).update(__getattr__=fetch, __all__=[])
    return module


def _borrow_names(solution: Solution, names: dict[str, Any], tree: ast.Module, entry_point: str | None) -> None:
    """Give the script those of the solution's names that it uses, but never in place of a builtin or its helpers."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    modules = {key for key, value in names.items() if isinstance(value, ModuleType)}
    protected = {*vars(builtins), *modules, *(names if entry_point else defined_in(names))} - {entry_point, "Solution"}
    if not entry_point:
        protected -= _builtin_under_test(tree, set(solution.greeting["names"]))
    for name in sorted(used - protected):
        if hasattr(sys.modules["solution"], name):
            names[name] = getattr(sys.modules["solution"], name)


def _builtin_under_test(tree: ast.Module, offered: set[str]) -> set[str]:
    """A problem may ask for a function called `sum`. Then the script uses only builtins, and that one innermost."""
    nodes = list(ast.walk(tree))  # outer ones first
    own = {getattr(node, "name", None) for node in nodes if not isinstance(node, ast.alias)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module != "solution":
            own |= {alias.asname or alias.name for alias in node.names}
    calls = [node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {(alias.asname or alias.name) for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    if {node.id for node in nodes if isinstance(node, ast.Name)} - own - set(vars(builtins)):
        return set()
    return set([name for name in calls if name in offered][-1:])


def _has_tests(names: dict[str, Any]) -> bool:
    def is_test(name: str, value: Any) -> bool:
        if not isinstance(value, type):
            return name.startswith("test") and isinstance(value, FunctionType)
        is_case = any(base.__module__ == "unittest.case" for base in value.__mro__)
        return (name.startswith("Test") or is_case) and any(key.startswith("test") for key in dir(value))

    return any(is_test(*item) for item in names.items())


def _pytest_passes(names: dict[str, Any], unusable: Unusable) -> bool:
    """The script is in no file that the solution could read, so pytest is handed it as a module."""
    import pytest

    module = ModuleType("test_solution")
    vars(module).update({key: value for key, value in names.items() if not key.startswith("__")})

    class Script(pytest.Module):
        def _getobj(self) -> ModuleType:
            return module

    class Plugin:
        def pytest_collect_directory(self, path: Any, parent: Any) -> Any:
            return pytest.Dir.from_parent(parent, path=path)  # not a package, which it would import

        def pytest_pycollect_makemodule(self, module_path: Any, parent: Any) -> Any:
            return Script.from_parent(parent, path=module_path)

        def pytest_exception_interact(self, call: Any) -> None:
            if call.when == "collect":
                unusable(f"pytest cannot collect its tests: {call.excinfo.value}")
            if call.excinfo.errisinstance(pytest.FixtureLookupError):
                unusable(f"pytest has no fixture {call.excinfo.value.argname!r}")
            os._exit(FAILED)

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    here = os.path.dirname(__file__)
    options = ["--assert=plain", "--capture=no", "--tb=no", "--noconftest", "-c", os.devnull, f"--rootdir={here}"]
    options += [f"--confcutdir={here}", *(f"-pno:{name}" for name in ("cacheprovider", "faulthandler"))]
    vars(os)["chdir"] = lambda _: None  # pytest ends by going back to where it is, which the sandbox refuses
    try:
        status = pytest.main([__file__, *options], [Plugin()])
    except Exception as error:  # noqa: BLE001 - a test's failure never gets here
        unusable(f"pytest failed: {error!r}")
    if status > pytest.ExitCode.INTERRUPTED:
        unusable(f"pytest could not run its tests ({status!r})")
    return status == pytest.ExitCode.OK
