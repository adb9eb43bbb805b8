"""Gemma 3: five layers with a window to one without, a RoPE for each kind, and norms after each block too."""

from collections.abc import Mapping
from dataclasses import replace

from prime_megatron.errors import UserError
from prime_megatron.models.families.base import (
    FULL,
    SLIDING,
    Family,
    HfConfig,
    VisionWrapper,
    attention,
    head_size,
    listed,
    require,
    whole_number,
)
from prime_megatron.models.layer import Layer, Mlp
from prime_megatron.models.rope import LOCAL_THETA

_SUPPORTED = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}
_SUPPORTED_CAPS = {"final_logit_softcapping": None, "attn_logit_softcapping": None}


def _standardise(config: HfConfig) -> HfConfig:
    """Write the two RoPEs as transformers 4 does: the full layers' as any model's, and the others' base beside it."""
    if not isinstance(ropes := config.get("rope_parameters"), Mapping):
        return config
    if not all(kind in (FULL, SLIDING) and isinstance(rope or {}, Mapping) for kind, rope in ropes.items()):
        raise UserError(f"the model's rope_parameters must hold one RoPE for {FULL} and one for {SLIDING}")
    full, local = {**(ropes.get(FULL) or {}), **(config.get("rope_scaling") or {})}, ropes.get(SLIDING) or {}
    if local.get("rope_type", "default") != "default":
        raise UserError(f"the model scales the RoPE of its {SLIDING} layers, which is not supported")
    rest = {key: value for key, value in config.items() if key != "rope_parameters"}
    return rest | {"rope_scaling": full} | ({LOCAL_THETA: local["rope_theta"]} if "rope_theta" in local else {})


def _layer(config: HfConfig, index: int) -> Layer:
    require(config, _SUPPORTED | _SUPPORTED_CAPS)
    usual = SLIDING if (index + 1) % whole_number(config, "sliding_window_pattern") else FULL
    if listed(config, "layer_types", index, usual, (FULL, SLIDING)) == SLIDING:
        plain = attention({**config, "rope_scaling": None, "rope_theta": config[LOCAL_THETA]}, sliding=True)
    else:
        plain = attention(config)
    scale = plain.scale * (head_size(config) / whole_number(config, "query_pre_attn_scalar")) ** 0.5
    mlp = Mlp(whole_number(config, "intermediate_size"), "gelu_tanh")
    return Layer(replace(plain, scale=scale), mlp, post_norms=True)


# The published vision checkpoints leave out every key that has its default, even sizes.
GEMMA3 = Family(
    "Gemma3",
    {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    | {"max_position_embeddings": 131072, "rope_theta": 1e6, LOCAL_THETA: 1e4, "tie_word_embeddings": True}
    | {"sliding_window": 4096, "sliding_window_pattern": 6},
    _layer,
    qkv_bias="attention_bias",
    attention_output_bias="attention_bias",
    qk_norm=True,
    zero_centered_norms=True,
    scales_embedding=True,
    vision=VisionWrapper("gemma3", {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."}),
    untrained=("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."),
    standardise=_standardise,
)
