"""The keys of the policy model, and of its LoRA adapters."""

from typing import Literal

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
)

from prime_megatron.settings.section import Section

Recomputation = bool | Literal["selective"]


class ModelConfig(Section):
    path: str = Field(min_length=1)
    """A Hugging Face model: its name on the hub, or a folder."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Of weights and activations; master weights are float32. `auto`: bfloat16 where the processor is fast at it."""
    recompute_activations: Recomputation = False
    """`true` keeps only each layer's input, and recomputes the rest in the backward pass, for a third more time.
    `selective` recomputes only the MLPs or the experts, which hold most activations, and never the attention."""
    config_overrides: dict[str, JsonValue] = Field(default={})
    """Merged into the model's config.json, such as `rope_scaling` or `max_position_embeddings`. It reaches the
    engine, the exports, and PRIME's reward model and references; not a PRM or a teacher."""


class LoraConfig(Section):
    rank: int = Field(default=0, ge=0, le=1024)
    """Above 0, the policy and PRIME's reward model are LoRA adapters of this rank on frozen weights, in the local
    layers. They want about ten times the learning rate."""
    alpha: PositiveFloat = 32.0
    """An adapter's output is multiplied by `alpha` / `rank`."""
