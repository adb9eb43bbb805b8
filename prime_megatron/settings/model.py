"""The keys of the policy model, and of its LoRA adapters."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
)

from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import FIXED, FREE, SFT, TRAIN, TRAINING, WITH_MODEL, FixedEntries, Unused

Recomputation = bool | Literal["selective"]

NO_LORA = Unused("lora.rank is 0", lambda run: not run.config.lora.rank)


class ModelConfig(Section):
    USAGE = (WITH_MODEL,)

    path: Annotated[str, FREE] = Field(min_length=1)
    """A Hugging Face model: its name on the hub, or a folder."""
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], FREE] = "auto"
    """Of weights and activations; master weights are float32. `auto`: bfloat16 where the processor is fast at it."""
    recompute_activations: Annotated[Recomputation, TRAINING, FREE] = False
    """`true` keeps only each layer's input, and recomputes the rest in the backward pass, for a third more time.
    `selective` recomputes only the MLPs or the experts, which hold most activations, and never the attention."""
    config_overrides: Annotated[dict[str, JsonValue], FREE, FixedEntries("rope")] = Field(default={})
    """Merged into the model's config.json, such as `rope_scaling` or `max_position_embeddings`. It reaches the
    engine, the exports, and PRIME's reward model and references; not a PRM or a teacher."""


class LoraConfig(Section):
    USAGE = (TRAIN | SFT, FIXED)

    rank: int = Field(default=0, ge=0, le=1024)
    """Above 0, the policy and PRIME's reward model are LoRA adapters of this rank on frozen weights, in the local
    layers. They want about ten times the learning rate."""
    alpha: Annotated[PositiveFloat, NO_LORA] = 32.0
    """An adapter's output is multiplied by `alpha` / `rank`."""
