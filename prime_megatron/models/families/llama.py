"""Llama, and Mistral and Mixtral, which add a window to every layer."""

from prime_megatron.models.families.base import ExpertNames, Family, attention, experts, swiglu
from prime_megatron.models.layer import Layer

LLAMA = Family(
    "Llama",
    {"max_position_embeddings": 2048},
    lambda config, _: Layer(attention(config), swiglu(config)),
    qkv_bias="attention_bias",
    attention_output_bias="attention_bias",
    mlp_bias="mlp_bias",
)
MISTRAL = Family(
    "Mistral",
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    lambda config, _: Layer(attention(config, sliding=True), swiglu(config)),
)
MIXTRAL = Family(
    "Mixtral",
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    | {"num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True},
    lambda config, _: Layer(attention(config, sliding=True), experts(config, "intermediate_size")),
    experts=ExpertNames("block_sparse_moe", ("w1", "w3", "w2")),
)
