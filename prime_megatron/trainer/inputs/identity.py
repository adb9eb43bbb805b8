"""What a resumed run must find unchanged."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from prime_megatron.config import Config
from prime_megatron.models.hub import fetch_model, fingerprint
from prime_megatron.runs.checkpoints import Command


@dataclass(frozen=True)
class Identity:
    """What a resumed run must find unchanged."""

    command: Command
    fingerprints: dict[str, str]
    """By config key."""
    data_files: Sequence[Path] = ()


def supervised_identity(config: Config, command: Command, data: str) -> Identity:
    return Identity(command, {"model.path": fingerprint(fetch_model(config.model.path)), "data.train_files": data})
