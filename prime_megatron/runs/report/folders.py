"""Finding the runs that `report` is given, and reading what tells them apart."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from prime_megatron.config.keys import by_dotted_key
from prime_megatron.errors import UserError
from prime_megatron.runs.checkpoints import MANIFEST, Checkpoints
from prime_megatron.runs.metrics import METRICS_FILE, OUTCOME_FILE
from prime_megatron.runs.report.excerpts import shorten
from prime_megatron.support.text import printable

MAX_RUNS = 256
MAX_DEPTH = 4
"""How many levels below a parent folder are searched for runs."""
_MAX_CONFIG_CHARACTERS = 100_000
_CONFIG_FILE = "config.yaml"


@dataclass(frozen=True, eq=False)
class Run:
    """A run's folder, with its config."""

    name: str
    folder: Path
    config: str
    settings: dict[str, str]
    """The config's values as text, by dotted key. It is empty if the config cannot be read."""
    validation: str | None
    """The fingerprint of the contents of `data.val_files`, if a checkpoint has recorded one."""

    def has_same_validation(self, other: "Run") -> bool:
        """Compare the validation sets by their contents where both runs recorded them, and otherwise by their names."""
        if self.settings.get("eval.max_prompts") != other.settings.get("eval.max_prompts"):
            return False
        if self.validation and other.validation:
            return self.validation == other.validation
        return self.settings.get("data.val_files") == other.settings.get("data.val_files")


@contextmanager
def reading() -> Iterator[None]:
    """Turn a failed read into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """Return the runs in these folders, each of which is a run's or a parent of runs. No run appears twice."""
    found: dict[Path, Path] = {}
    with reading():
        for path in paths:
            if not path.is_dir():
                raise UserError(f"{path} is not a folder. `report` takes runs' folders, or a parent folder of runs.")
            folders = list(search(path, is_run))
            if not folders and not (path / _CONFIG_FILE).exists():  # a run that has only just begun has nothing else
                raise UserError(
                    f"{path} is not a run's folder: no {METRICS_FILE} is in it, or up to {MAX_DEPTH} levels below it."
                )
            for folder in folders or [path]:
                found.setdefault(folder.resolve(), folder)
        if not 1 <= len(found) <= MAX_RUNS:
            raise UserError(f"A report shows from 1 to {MAX_RUNS} runs, not {len(found)}.")
        return [_read_run(name, folder) for name, folder in zip(short_names(list(found.values())), found, strict=True)]


def short_names(folders: Sequence[Path]) -> list[str]:
    """Name the folders by the shortest paths that tell them apart, such as a/seed0 and b/seed0."""
    absolute = [Path(os.path.abspath(folder)) for folder in folders]
    root = os.path.commonpath([folder.parent for folder in absolute])
    return [str(folder.relative_to(root)) for folder in absolute]


def read_text(path: Path, limit: int) -> str:
    return shorten(path.read_text(encoding="utf-8", errors="replace"), limit) if path.is_file() else ""


def is_run(folder: Path) -> bool:
    return (folder / METRICS_FILE).exists() or (folder / OUTCOME_FILE).exists()


def search(folder: Path, is_wanted: Callable[[Path], bool], depth: int = MAX_DEPTH) -> Iterator[Path]:
    """Yield the folder if it is wanted, and otherwise the wanted ones below it. Hidden folders are passed over."""
    if is_wanted(folder):
        yield folder
    elif depth:
        children = [child for child in folder.iterdir() if child.is_dir() and not child.name.startswith(".")]
        for child in sorted(children, key=_natural_order):
            yield from search(child, is_wanted, depth - 1)


def _natural_order(path: Path) -> str:
    """Make a sort key under which seed2 comes before seed10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), path.name)


def _read_run(name: str, folder: Path) -> Run:
    config = read_text(folder / _CONFIG_FILE, _MAX_CONFIG_CHARACTERS)
    return Run(name, folder, config, _settings(config), _validation_fingerprint(folder))


def _settings(config: str) -> dict[str, str]:
    """Read a config by dotted key, without the schema, which a run of another version need not fit."""
    try:
        # Aliases are refused: a resolved config has none, and they can expand without bound.
        if "*" in config and any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(config, yaml.SafeLoader)):
            return {}
        values = yaml.safe_load(config)
        settings = by_dotted_key(values) if isinstance(values, dict) else ()
        return {key: _as_text(value) for key, value in settings}
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}  # The page still shows the file's text.


def _as_text(value: object) -> str:
    """Write a setting so that different values look different: text is quoted if white space would hide in it."""
    if isinstance(value, str):
        is_plain = value.isprintable() and value == " ".join(value.split()) and value not in ("", "null")
        return value if is_plain else printable(json.dumps(value, ensure_ascii=False))
    return "null" if value is None else str(value)


def _validation_fingerprint(folder: Path) -> str | None:
    checkpoints = Checkpoints(folder)
    try:
        manifest = json.loads((checkpoints.path(checkpoints.steps()[0]) / MANIFEST).read_bytes())
        return shorten(str(manifest["contents"]["data.val_files"]), 64)
    except (LookupError, OSError, TypeError, ValueError):  # no checkpoint, one of an older version, or a damaged one
        return None
