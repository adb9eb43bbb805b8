"""What is on the GPU in each phase of a step. The offloader and the memory plan both follow this table."""

from typing import Literal

from prime_megatron.credit.roles import Role
from prime_megatron.settings.run import OffloadConfig

# Any model that a source of credit trains is updated in the phase `reward_update`.
Phase = Literal["sync", "rollout", "eval", "scoring", "reward_update", "policy_update", "checkpoint"]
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


def is_resident(config: OffloadConfig, phase: Phase, at_work: Role | None, role: Role, part: Part) -> bool:
    """Return whether this part of `role` is on the GPU while `at_work` works. An adapter also needs its base."""
    is_needed = at_work is not None and role.name in (at_work.name, at_work.base) and part in NEEDED[phase]
    return is_needed or not getattr(config, role.offload_key if part == "weights" else part)
