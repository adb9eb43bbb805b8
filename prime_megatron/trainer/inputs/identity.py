"""What a resumed run must find unchanged, and what it watches for edits."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from prime_megatron.config import Config
from prime_megatron.data.sources import find_sources
from prime_megatron.errors import UserError
from prime_megatron.models.hub import fetch_model, fingerprint
from prime_megatron.runs.checkpoints import Command
from prime_megatron.support.user_code import is_reference
from prime_megatron.support.user_sources import source_files


@dataclass(frozen=True)
class Identity:
    """Fingerprints of a run's inputs, by config key."""

    command: Command
    fingerprints: dict[str, str]
    """Of the models, and of the training rows as they are understood. A resumed run must find them unchanged."""
    earlier_data: Callable[[], Collection[str]] = tuple
    """The fingerprints that earlier versions gave the same training rows. Slow, so it is called only on a mismatch."""
    contents: dict[str, str] = field(default_factory=dict)
    """Of the bytes of the data files, the user's code and the chat template. A resumed run lists edits to them."""


def supervised_identity(
    config: Config, command: Command, data: str, earlier_data: Callable[[], Collection[str]] = tuple
) -> Identity:
    fingerprints = {"model.path": fingerprint(fetch_model(config.model.path)), "data.train_files": data}
    return Identity(command, fingerprints, earlier_data=earlier_data)


def with_contents(identity: Identity, config: Config) -> Identity:
    """Read the files that the config names, and fill in `contents`. Names and times play no part."""
    data = {"data.train_files": config.data.train_files, "data.val_files": config.data.val_files}
    contents = {key: _data_digest(names) for key, names in data.items() if names}
    if template := config.data.chat_template_file:
        contents["data.chat_template_file"] = _digest([_file_digest(template.expanduser())])
    code = config.own_code if identity.command == "train" else {}
    if identity.command == "train" and config.rollout.has_environment and is_reference(str(config.rollout.environment)):
        code["rollout.environment"] = str(config.rollout.environment)
    for key, reference in code.items():
        name = reference.rpartition(":")[2]
        contents[key] = _digest([name, *map(_file_digest, source_files(reference))])
    return replace(identity, contents=contents)


def _data_digest(names: Sequence[str]) -> str:
    parts: list[str] = []
    for source in find_sources(names):
        if source.files:
            parts += map(_file_digest, source.files)
        else:  # a built-in task
            parts += (ascii(block.rows.to_pylist()) for block in source.read(()))
    return _digest(parts)


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]
