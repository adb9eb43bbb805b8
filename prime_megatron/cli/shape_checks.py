"""Checks that a command's models fit their layouts and its sequences, from their config.json alone."""

from collections.abc import Mapping
from typing import Any

from prime_megatron.config import Config
from prime_megatron.config.command_roles import command_roles
from prime_megatron.credit.roles import POLICY, Role
from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.overrides import overridden_config


def shape_of(role: Role, model_config: dict[str, Any]) -> Architecture:
    """Read a model's shape from its config.json, with the role's overrides."""
    return Architecture.from_config(overridden_config(model_config, role.config_overrides))


def check_shapes(config: Config, command: str, ranks: int, shapes: Mapping[str, Architecture]) -> None:
    """Refuse models that cannot work here. `shapes` is by role name, and may leave out one that is not known yet."""
    roles = command_roles(config, command)
    if command not in ("eval", "label"):  # those only run the engine, which has no layout
        ranks = config.rollout.training_ranks(ranks) if command in ("train", "doctor") else ranks
        for role in roles:
            if role.name in shapes:
                shapes[role.name].check_layout(role.layout, role.layout_key)
            role.layout.data_parallel_size(ranks, role.layout_key)
            if role.layout.context > 1 and config.usable_kernels.layers != "local":  # a layout in a source's own code
                raise UserError(f"{role.name} has context parallelism, which needs kernels.layers=local")
            sharing = [shapes.get(other.name) for other in roles if other.layout_key == role.layout_key]
            if role.layout.expert > 1 and command != "score" and all(shape and not shape.experts for shape in sharing):
                raise UserError(
                    f"{role.layout_key}.expert={role.layout.expert} needs a model with experts, "
                    f"and {role.path} is dense"
                )
    policy = shapes.get(POLICY)
    if policy and command in ("train", "doctor") and config.rollout.router_replay:
        policy.check_replay()
    for role in roles:
        if role.head == "step" or role.name not in shapes:  # a step PRM has its own tokenizer, and reads in windows
            continue
        shape = shapes[role.name]
        shape.check_length(config.max_length)
        if policy and shape.vocab_size != policy.vocab_size:
            raise UserError(
                f"{role.name} reads the policy's tokens, but {role.path_key} has a vocabulary of {shape.vocab_size} "
                f"and model.path one of {policy.vocab_size}"
            )
