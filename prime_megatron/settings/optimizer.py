"""The optimizer's keys, which every model that learns has."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import FREE, Unused

CONSTANT_RATE = Unused("{section}.lr_schedule is constant", lambda run: run.value("lr_schedule") == "constant")


class OptimizerConfig(Section):
    lr: Annotated[NonNegativeFloat, FREE] = 1e-6
    """AdamW's peak learning rate."""
    lr_schedule: Annotated[Literal["constant", "cosine"], FREE] = "constant"
    """What follows the warm-up. The rate changes once a step."""
    warmup_steps: Annotated[NonNegativeInt, FREE] = 0
    """Steps over which the rate rises linearly to `lr`."""
    min_lr_ratio: Annotated[float, CONSTANT_RATE, FREE] = Field(default=0.0, ge=0, le=1)
    """Where the cosine ends, as a share of `lr`."""
    weight_decay: Annotated[NonNegativeFloat, FREE] = 0.0
    """Decoupled weight decay. Norms and biases are exempt."""
    adam_beta1: Annotated[float, FREE] = Field(default=0.9, ge=0, lt=1)
    """The decay of Adam's first moment."""
    adam_beta2: Annotated[float, FREE] = Field(default=0.999, ge=0, lt=1)
    """The decay of Adam's second moment."""
    adam_eps: Annotated[PositiveFloat, FREE] = 1e-8
    """Adam's epsilon."""
    grad_clip: Annotated[PositiveFloat, FREE] = 1.0
    """The largest global gradient norm."""
