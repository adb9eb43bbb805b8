"""The source files of a user's own code, found without running any of it."""

import ast
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

from prime_megatron.support.user_code import file_of


def source_files(reference: str) -> list[Path]:
    """The file that `file.py:name` or `module:name` names, and the user's own modules that it imports in turn.

    Those are the modules beside the file, or in the working directory; of an installed package, only its own.
    """
    only_package = None
    if file := file_of(reference):
        root, found = file.parent, [file] if file.is_file() else []
    else:
        names = reference.rpartition(":")[0].split(".")
        root = _root_of(names[0])
        found = list(_module_files(root, names))
        only_package = None if root == Path.cwd() else names[0]
    for path in found:  # which grows
        for level, names in _imports(path):
            if level:
                folder = path.parents[min(level, len(path.parents)) - 1]
            elif names[0] != "prime_megatron" and only_package in (None, names[0]):
                folder = root
            else:
                continue
            found += [each for each in _module_files(folder, names) if each not in found]
    return found


def _root_of(name: str) -> Path:
    """The folder from which this top-level module is imported."""
    spec = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).parent
    return Path(spec.origin).parent if spec and spec.origin and spec.has_location else Path.cwd()


def _module_files(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """The files that importing the dotted name runs. Its last part may be a function's name, which has none."""
    for name in names:
        yield from (path for path in (folder / f"{name}.py", folder / name / "__init__.py") if path.is_file())
        folder /= name


def _imports(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each imported name's parts, after the number of dots that make it relative."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError):  # importing it will say so, under the config's key
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)
