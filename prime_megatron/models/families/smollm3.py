"""SmolLM3: Llama without positions in every fourth layer."""

from prime_megatron.models.families.base import FULL, SLIDING, Family, HfConfig, attention, listed, swiglu, whole_number
from prime_megatron.models.layer import Layer


def _layer(config: HfConfig, index: int) -> Layer:
    usually_rotates = (index + 1) % whole_number(config, "no_rope_layer_interval") != 0
    rotates = bool(listed(config, "no_rope_layers", index, usually_rotates, (0, 1)))  # despite its name, 1 is RoPE
    usual = SLIDING if config.get("use_sliding_window") and not rotates else FULL
    sliding = listed(config, "layer_types", index, usual, (FULL, SLIDING)) == SLIDING
    return Layer(attention(config, sliding=sliding, rotates=rotates), swiglu(config))


SMOLLM3 = Family(
    "SmolLM3",
    {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6}
    | {"tie_word_embeddings": True, "no_rope_layer_interval": 4},
    _layer,
    qkv_bias="attention_bias",
    attention_output_bias="attention_bias",
    mlp_bias="mlp_bias",
)
