"""How a step PRM reads its input. `train-prm` records that in its config.json, and its users follow it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prime_megatron.config.reward_model import RewardModelConfig
from prime_megatron.models.architecture import read_model_config

_KEYS = ("prompt", "step_separator")


def format_record(settings: Mapping[str, Any]) -> dict[str, str]:
    """For the config.json of a PRM that is trained with these `reward_model` settings."""
    return {f"prm_{key}": settings[key] for key in _KEYS}


def follow_format(settings: RewardModelConfig, folder: Path) -> tuple[RewardModelConfig, list[str]]:
    """The settings with the PRM's own format where the user has set none, and a warning for each that differs."""
    config = read_model_config(folder)
    own = {key: config[f"prm_{key}"] for key in _KEYS if f"prm_{key}" in config}
    if "Qwen2ForProcessRewardModel" in (config.get("architectures") or ()):  # Qwen2.5-Math-PRM
        own = {"step_separator": "<extra_0>"} | own
    warnings = [
        f"reward_model.{key} is {getattr(settings, key)!r}, but the PRM in {folder} was trained with {value!r}."
        for key, value in own.items()
        if key in settings.model_fields_set and getattr(settings, key) != value
    ]
    return RewardModelConfig.model_validate(own | settings.model_dump(exclude_unset=True)), warnings
