"""Qwen2 and 2.5, Qwen3 and Qwen3-MoE. Their windows are off unless `use_sliding_window` is set."""

from prime_megatron.models.families.base import (
    FULL,
    SLIDING,
    ExpertNames,
    Family,
    HfConfig,
    attention,
    experts,
    listed,
    swiglu,
)
from prime_megatron.models.layer import Layer


def _dense_layer(config: HfConfig, index: int) -> Layer:
    sliding = False
    if config.get("use_sliding_window"):
        usual = SLIDING if index >= config.get("max_window_layers", 28) else FULL
        sliding = listed(config, "layer_types", index, usual, (FULL, SLIDING)) == SLIDING
    return Layer(attention(config, sliding=sliding), swiglu(config))


def _expert_layer(config: HfConfig, _: int) -> Layer:
    sliding = bool(config.get("use_sliding_window"))
    return Layer(attention(config, sliding=sliding), experts(config, "moe_intermediate_size"))


_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
QWEN2 = Family("Qwen2", _DEFAULTS, _dense_layer, qkv_bias=True)
QWEN3 = Family(
    "Qwen3",
    _DEFAULTS | {"head_dim": 128},
    _dense_layer,
    qkv_bias="attention_bias",
    attention_output_bias="attention_bias",
    qk_norm=True,
)
QWEN3_MOE = Family(
    "Qwen3Moe",
    _DEFAULTS | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": False},
    _expert_layer,
    qk_norm=True,
    experts=ExpertNames("mlp"),
)
