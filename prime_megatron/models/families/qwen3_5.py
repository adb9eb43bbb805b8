"""Qwen3.5 and its successors, dense or with experts: three layers of Gated DeltaNet to one of gated attention.

Its RoPE has three axes, for images. A text token has the same position on all three, which makes it plain RoPE.
"""

from dataclasses import replace

from prime_megatron.errors import UserError
from prime_megatron.models.families.base import (
    FULL,
    LINEAR,
    ExpertNames,
    Family,
    HfConfig,
    VisionWrapper,
    attention,
    experts,
    listed,
    require,
    swiglu,
    whole_number,
)
from prime_megatron.models.layer import Attention, DeltaNet, Layer
from prime_megatron.models.rope import ROTATED_SHARE, rope_settings

# In the order of `DeltaNet`'s fields.
_DELTA_NET_DEFAULTS = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_DEFAULTS = _DELTA_NET_DEFAULTS | {"max_position_embeddings": 32768, "head_dim": 256, "full_attention_interval": 4}
_PREFIXES = {"model.": "model.language_model."}


def _standardise(config: HfConfig) -> HfConfig:
    """State the rotated share of a head, which a config has in its RoPE, beside it, or nowhere."""
    return {ROTATED_SHARE: rope_settings({**_DEFAULTS, **config}).get(ROTATED_SHARE, 0.25), **config}


def _attention(config: HfConfig, index: int) -> Attention | DeltaNet:
    require(config, {"attention_bias": False, "attn_output_gate": True, "layer_scale": None})
    if config.get("output_gate_type") != "silu":  # the DeltaNet's, for which "swish" is another word
        require(config, {"output_gate_type": "swish"})
    usual = LINEAR if (index + 1) % whole_number(config, "full_attention_interval") else FULL
    if listed(config, "layer_types", index, usual, (FULL, LINEAR)) == FULL:
        return replace(attention(config, partial=True), gated=True)
    net = DeltaNet(*(whole_number(config, key) for key in _DELTA_NET_DEFAULTS))
    if net.value_heads % net.key_heads:
        raise UserError("the model's linear_num_value_heads must be a multiple of its linear_num_key_heads")
    return net


def _expert_layer(config: HfConfig, index: int) -> Layer:
    require(config, {"norm_topk_prob": True})
    shared_size = whole_number(config, "shared_expert_intermediate_size")
    return Layer(_attention(config, index), experts(config, "moe_intermediate_size", shared_size))


QWEN3_5 = Family(
    "Qwen3_5",
    _DEFAULTS | {"num_key_value_heads": 4},
    lambda config, index: Layer(_attention(config, index), swiglu(config)),
    qk_norm=True,
    zero_centered_norms=True,
    vision=VisionWrapper("qwen3_5", _PREFIXES),
    untrained=("model.visual.", "mtp."),  # the latter predict several tokens at once, for speculative decoding
    standardise=_standardise,
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    class_prefix="Qwen3_5Moe",
    defaults=_DEFAULTS
    | {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8, "norm_topk_prob": True}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    layer=_expert_layer,
    experts=ExpertNames("mlp", stacked=True),
    vision=VisionWrapper("qwen3_5_moe", _PREFIXES),
)
