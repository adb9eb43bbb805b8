"""Fetching the models that a command names, and checking that they suit it."""

from pathlib import Path

from prime_megatron.config import Config
from prime_megatron.data.prm_encoder import PrmEncoder
from prime_megatron.models.files import ModelUse, WeightReader
from prime_megatron.models.hub import fetch_model
from prime_megatron.models.overrides import overridden_folder
from prime_megatron.models.prm_format import follow_format
from prime_megatron.runs.checkpoints import is_checkpoint_model


def fetch_checked_model(config: Config, command: str, key: str) -> Path:
    """The folder of the model under this config key, once its tensors' names and shapes suit the command."""
    use: ModelUse = "new_prm" if command == "train-prm" else "language"
    if key == "reward_model.path" and config.reward_model_kind == "step":
        use = "prm"
    if command == "score":
        return fetch_model(str(config.reward_model.path))
    folder = fetch_model(config.model_paths[key])
    if command == "eval" and is_checkpoint_model(folder):
        return folder
    if use == "language":
        WeightReader(folder)
    else:
        check_prm(config, folder, use)
    return overridden_folder(folder, config.overrides_of(key))


def check_prm(config: Config, folder: Path, use: ModelUse) -> None:
    """Refuse a model whose weights or tokenizer do not suit the step PRM's format."""
    settings, _ = follow_format(config.reward_model, folder)
    WeightReader(folder, use, label_tokens=PrmEncoder(folder, settings).label_tokens)


def with_prm_format(config: Config, folder: Path) -> tuple[Config, list[str]]:
    settings, warnings = follow_format(config.reward_model, folder)
    return config.model_copy(update={"reward_model": settings}), warnings
