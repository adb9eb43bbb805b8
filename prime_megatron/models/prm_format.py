"""How a PRM reads its input. `train-prm` records that in its config.json, and public PRMs are recognised."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prime_megatron.errors import UserError
from prime_megatron.models.architecture import read_model_config
from prime_megatron.models.files import VALUE_HEAD, score_head
from prime_megatron.settings.reward_model import RewardModelConfig

VALUE_MODEL_KEY = "value_model"
"""True in the config.json of an exported critic, whose head has the same shape as a step PRM's."""
_KEYS = ("prompt", "step_separator")
_FORMAT_DEFAULTS = {
    "skywork": {"prompt": "question", "step_separator": "\n"},
    "math_shepherd": {"prompt": "question", "step_separator": " ки"},
    "rlhflow": {"prompt": "question"},
}
_QWEN_CLASSES = {"Qwen2ForProcessRewardModel", "Qwen2ForRewardModel"}
# These are plain language models, so only their names tell what they were trained for.
_FORMAT_OF_NAME = {
    "math-shepherd-mistral-7b-prm": "math_shepherd",
    "llama3.1-8b-prm-mistral-data": "rlhflow",
    "llama3.1-8b-prm-deepseek-data": "rlhflow",
}


def format_record(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the entries for the config.json of a PRM that is trained with these `reward_model` settings."""
    return {f"prm_{key}": settings[key] for key in _KEYS}


def own_format(folder: Path) -> str | None:
    """Return the `reward_model.format` that the model's files show. None for a language model that is no known PRM."""
    if read_model_config(folder).get(VALUE_MODEL_KEY):
        raise UserError(
            f"{folder} is a critic: its head foretells a response's score, and does not judge steps. It can be the "
            "`path` of a critic. For a step PRM, use the reward_model/ that `train-prm` writes"
        )
    if head := score_head(folder):
        return read_model_config(folder).get("prm_format", "skywork" if head == VALUE_HEAD else "separator")
    folder = folder.absolute()
    in_hub_cache = folder.parent.name == "snapshots"
    return _FORMAT_OF_NAME.get((folder.parents[1].name.split("--")[-1] if in_hub_cache else folder.name).lower())


def follow_format(
    settings: RewardModelConfig, folder: Path, section: str = "reward_model"
) -> tuple[RewardModelConfig, list[str]]:
    """Fill in the PRM's own format where the user has set none, and return a warning for each setting that differs.

    `section` names the settings in messages.
    """
    if settings.format == "implicit":
        raise UserError(f"{section}.format=implicit is for `score`; PURE and `train-prm` need a step PRM's format")
    config, given = read_model_config(folder), settings.model_dump(exclude_unset=True)
    if settings.format == "auto":
        given.pop("format", None)
    found = own_format(folder)
    chosen = given.get("format", found or "separator")
    own: dict[str, Any] = {"format": found} if found else {}
    own |= _FORMAT_DEFAULTS.get(chosen, {})
    if chosen == found:
        if chosen == "separator" and _QWEN_CLASSES.intersection(config.get("architectures") or ()):
            own |= {"prompt": "chat", "step_separator": "<extra_0>"}
        own |= {key: config[f"prm_{key}"] for key in _KEYS if f"prm_{key}" in config}
    warnings = [
        f"{section}.{key} is {given[key]!r}, but the PRM in {folder} was trained with {value!r}."
        for key, value in own.items()
        if given.get(key, value) != value
    ]
    if chosen == "rlhflow" and "step_separator" in given and "step_separator" not in own:
        warnings.append(f"{section}.step_separator has no effect: in RLHFlow's format each step is a user's turn.")
    followed = RewardModelConfig.model_validate({"format": chosen} | own | given)
    # What follows the PRM stays unset, so that a run's saved config does not force this PRM's format on another.
    return RewardModelConfig.model_construct(set(given), **dict(followed)), warnings
