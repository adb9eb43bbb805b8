"""Fetches the models that a command names, and checks that their tensors suit their roles."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from prime_megatron.config import Config
from prime_megatron.config.command_roles import command_roles
from prime_megatron.credit.roles import Role
from prime_megatron.data.prm_encoder import PrmEncoder
from prime_megatron.models.files import ModelUse, WeightReader
from prime_megatron.models.hub import fetch_model
from prime_megatron.models.overrides import overridden_folder
from prime_megatron.models.prm_format import follow_format
from prime_megatron.runs.checkpoints import is_checkpoint_model


def fetch_role_model(role: Role) -> Path:
    """Return the folder of a role's first weights, with its overrides. A frozen model must bring its own head."""
    folder, label_tokens = fetch_model(role.path), None
    use: ModelUse = "language" if role.head == "language" else "new_prm" if role.optimizer else "prm"
    if role.reading:
        label_tokens = PrmEncoder(folder, follow_format(role.reading, folder)[0]).label_tokens
    WeightReader(folder, use, label_tokens=label_tokens)
    return overridden_folder(folder, role.config_overrides)


def fetch_command_model(config: Config, command: str) -> Path:
    """Return the folder of the one model that a command other than `train` names."""
    [role] = command_roles(config, command)
    folder = fetch_model(role.path)
    # `score` takes several kinds of model, and checks each itself. `eval` reads a checkpoint without an export.
    if command == "score" or (command == "eval" and is_checkpoint_model(folder)):
        return folder
    return fetch_role_model(role)


def with_prm_formats(config: Config, roles: Sequence[Role], folders: Mapping[str, Path]) -> tuple[Config, list[str]]:
    """Fill in the format that the `reward_model` section's PRM was trained with. `folders` is by role name.

    Also returns a warning for each setting, of any step PRM, that differs from its training.
    """
    warnings = []
    for role in roles:
        if role.reading and role.name == "reward_model":
            settings, mismatches = follow_format(config.reward_model, folders[role.name])
            config = config.model_copy(update={"reward_model": settings})
            warnings += mismatches
        elif role.reading:
            warnings += follow_format(role.reading, folders[role.name], role.name)[1]
    return config, warnings
