"""Finds the model that an implicit PRM was trained against. That is what tells it from any other language model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prime_megatron.config.yaml_text import read_yaml
from prime_megatron.models.architecture import read_model_config
from prime_megatron.models.files import REFERENCE_KEY
from prime_megatron.runs.folder import CREDIT_MODELS


def reference_in_run(config: Mapping[str, Any], role: str) -> str | None:
    """Return the reference of a language model that an RL run has trained, or None if it is no implicit PRM."""
    source, _, attribute = role.rpartition(".")
    options = (config.get("credit") or {}).get(source, {}) if source else config["reward_model"]
    if attribute != "reward_model" or (source and options.get("source") != "implicit"):
        return None
    return options.get("ref_path") or config["model"]["path"]


def trained_against(folder: Path) -> str | None:
    """Return the reference of the implicit PRM in a run's folder, or in an export. None for other language models."""
    folder = folder.absolute()
    run = folder.parents[1] if folder.parent.name == CREDIT_MODELS else folder.parent
    run_config = run / "config.yaml"
    reference = read_model_config(folder).get(REFERENCE_KEY)
    if not reference and run_config.is_file() and (run / "metrics.jsonl").is_file():
        # Not through `load_config`, which would import the run's own code.
        return reference_in_run(read_yaml(run_config.read_text(encoding="utf-8")), folder.name)
    return reference
