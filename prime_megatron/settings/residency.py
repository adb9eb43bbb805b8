"""What is on the GPU in each phase of a step. The offloader and the memory plan both follow this table."""

from typing import Literal

from prime_megatron.settings.run import OffloadConfig

Phase = Literal["sync", "rollout", "eval", "scoring", "reward_update", "policy_update", "checkpoint"]
ModelName = Literal["policy", "reference", "reward_model", "reward_reference"]
Part = Literal["weights", "gradients", "optimizer"]

# One model works at a time, and a phase needs these parts of it.
NEEDED: dict[Phase, tuple[Part, ...]] = {
    "sync": ("weights",),
    "rollout": (),
    "eval": (),
    "scoring": ("weights",),
    "reward_update": ("weights", "gradients", "optimizer"),
    "policy_update": ("weights", "gradients", "optimizer"),
    "checkpoint": ("weights", "optimizer"),
}


def is_resident(
    config: OffloadConfig,
    phase: Phase,
    at_work: ModelName | None,
    model: ModelName,
    part: Part,
    base: ModelName | None = None,
) -> bool:
    """`base` is the frozen model of which the one at work is an adapter."""
    needed = model in (at_work, base) and part in NEEDED[phase]
    return needed or not getattr(config, model.replace("reward_reference", "reference") if part == "weights" else part)
