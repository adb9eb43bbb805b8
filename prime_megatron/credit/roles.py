"""The models of a run, as `plan`, offloading, checkpoints, export and `doctor` see them."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import JsonValue

from prime_megatron.credit.models import RoleHead
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.settings.parallel import ParallelConfig
from prime_megatron.settings.reward_model import RewardModelConfig

POLICY, REFERENCE = "policy", "reference"


@dataclass(frozen=True)
class Role:
    """One model that a run loads."""

    name: str
    """Also that of its folders. A model of `credit.NAME` is `NAME.ATTRIBUTE`; one of the recipe's is `ATTRIBUTE`."""
    path_key: str
    """The setting that names its first weights, for messages and for the fingerprints of a checkpoint."""
    path: str
    layout: ParallelConfig
    layout_key: str = "parallel"
    head: RoleHead = "language"
    optimizer: OptimizerConfig | None = None
    """None for a frozen model."""
    prompts_per_update: int | None = None
    epochs: int = 1
    config_overrides: dict[str, JsonValue] = field(default_factory=dict)
    lora_rank: int = 0
    base: str | None = None
    """The role whose frozen weights this LoRA adapter shares. Without one it has its own."""
    offload_key: Literal["policy", "reference", "reward_model"] = "reward_model"
    """The key of `offload` that keeps its weights in host memory while it is idle."""
    reading: RewardModelConfig | None = None
    """How a model with a step head reads its input."""
