"""Users' own code, named as `file.py:name` or `module:name`. Only the standard library is imported."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from prime_megatron.errors import UserError

_added_folders: set[str] = set()


def is_reference(text: str) -> bool:
    source, _, name = text.rpartition(":")
    return bool(source) and name.isidentifier()


def file_of(reference: str) -> Path | None:
    source = reference.rpartition(":")[0]
    return Path(source).expanduser().absolute() if source.endswith(".py") else None


def load(key: str, reference: str) -> Any:
    """The function or class that the config's `key` names."""
    (source, _, name), path = reference.rpartition(":"), file_of(reference)
    if path and not path.is_file():
        raise UserError(f"{key}: there is no file {path}")
    if source == "__main__":
        raise UserError(f"{key}: other processes cannot import __main__; put {name} in a file of its own")
    _search_in(str(path.parent if path else Path.cwd()))
    try:
        module = _import_file(path, path.stat().st_mtime_ns) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # importing runs the user's code, which can raise anything
        raise UserError(f"{key}: importing {source} failed: {type(error).__name__}: {error}") from error
    if not callable(found := getattr(module, name, None)):
        own = [each for each, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UserError(f"{key}: {source} has no function {name} (it has: {', '.join(own) or 'none'})")
    return found


def _search_in(folder: str) -> None:
    """After Python's own folders, so that a user's math.py hides nothing, but before those of other references."""
    if folder in sys.path and folder not in _added_folders:
        return
    _added_folders.add(folder)
    own = [each for each in sys.path if each not in _added_folders]
    sys.path[:] = [*own, folder, *(each for each in sys.path if each not in own and each != folder)]


@cache
def _import_file(path: Path, version: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"user_code_{abs(hash((path, version)))}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From the source: cached bytecode would hide an edit that keeps the file's size and its time to the second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


class NamedCall:
    """Calls a function with those of the offered arguments that it declares, by name."""

    def __init__(self, label: str, function: Callable[..., Any], offered: Sequence[str]) -> None:
        self.label, self.function = label, function
        parameters = inspect.signature(function).parameters.values()
        by_name = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.names = [name for name in offered if takes_all or name in (each.name for each in by_name)]
        unmet = [each.name for each in parameters if each.default is each.empty and each.name not in self.names]
        if unmet := [name for name in unmet if not takes_all or name in (each.name for each in by_name)]:
            raise UserError(
                f"{label} takes {', '.join(unmet)}, but is called with any of ({', '.join(offered)}), by name"
            )

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        try:
            return self.function(**{name: arguments[name] for name in self.names})
        except Exception as error:
            if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
                raise
            assert error.__traceback__
            place = traceback.format_exception(type(error), error, error.__traceback__.tb_next)
            raise UserError(f"{self.label} failed:\n{''.join(place).rstrip()}") from error
