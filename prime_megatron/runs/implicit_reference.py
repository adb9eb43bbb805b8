"""Which model an implicit PRM was trained against. That is what tells it from any other language model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prime_megatron.config.yaml_text import read_yaml
from prime_megatron.models.architecture import read_model_config
from prime_megatron.models.files import REFERENCE_KEY


def reference_record(config: Mapping[str, Any]) -> dict[str, str]:
    """For the config.json of an exported implicit PRM, from the config of the run that trained it."""
    return {REFERENCE_KEY: config["reward_model"].get("ref_path") or config["model"]["path"]}


def trained_against(folder: Path) -> str | None:
    """The reference of a run's `reward_model/`, or of an export of it. None for any other language model."""
    folder = folder.absolute()
    run_config = folder.parent / "config.yaml"
    if folder.name == "reward_model" and run_config.is_file() and (folder.parent / "metrics.jsonl").is_file():
        # Not through `load_config`, which would import the run's own code.
        return reference_record(read_yaml(run_config.read_text(encoding="utf-8")))[REFERENCE_KEY]
    return read_model_config(folder).get(REFERENCE_KEY)
