"""The optimizer's keys, which every model that learns has."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from prime_megatron.settings.section import Section


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    lr_schedule: Literal["constant", "cosine"] = "constant"
    """What follows the warm-up. The rate changes once a step."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises linearly to `lr`."""
    min_lr_ratio: float = Field(default=0.0, ge=0, le=1)
    """Where the cosine ends, as a share of `lr`."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay. Norms and biases are exempt."""
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    """The decay of Adam's first moment."""
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    """The decay of Adam's second moment."""
    adam_eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    grad_clip: PositiveFloat = 1.0
    """The largest global gradient norm."""
