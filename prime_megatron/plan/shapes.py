"""Models' `config.json`, with the sizes of those that the presets name built in, so that presets plan offline."""

from pathlib import Path
from typing import Any

from prime_megatron.models.architecture import read_model_config
from prime_megatron.models.builtin import CHAIN_CONFIG, SUMS_CONFIG
from prime_megatron.models.hub import fetch_model

_QWEN_7B = {
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 131072,
}
_QWEN_MATH_7B = _QWEN_7B | {"max_position_embeddings": 4096}
_QWEN_32B = _QWEN_7B | {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 27648,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
}
_QWEN3_30B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
}
_QWEN3_5_4B = {
    "model_type": "qwen3_5",
    "tie_word_embeddings": True,
    "text_config": {
        "num_hidden_layers": 32,
        "full_attention_interval": 4,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "vocab_size": 248320,
        "tie_word_embeddings": True,
        "max_position_embeddings": 262144,
    },
}
_SMOLLM_135M = {
    "model_type": "llama",
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen/Qwen2.5-7B": _QWEN_7B,
    "Qwen/Qwen2.5-32B": _QWEN_32B,
    "Qwen/Qwen3-30B-A3B-Base": _QWEN3_30B,
    "Qwen/Qwen3-30B-A3B": _QWEN3_30B | {"max_position_embeddings": 40960},
    "Qwen/Qwen3.5-4B": _QWEN3_5_4B,
    # Both are fine-tuned from Qwen2.5-Math-7B.
    "PRIME-RL/Eurus-2-7B-SFT": _QWEN_MATH_7B,
    "jinachris/PURE-PRM-7B": _QWEN_MATH_7B,
    "HuggingFaceTB/SmolLM2-135M-Instruct": _SMOLLM_135M,
    "runs/quickstart_prm/reward_model": _SMOLLM_135M,
    "runs/sums/sft/model": SUMS_CONFIG,
    "runs/chain/sft/model": CHAIN_CONFIG,
    "runs/chain/prm/reward_model": CHAIN_CONFIG,
}


def model_config(name_or_folder: str) -> dict[str, Any]:
    if name_or_folder in SHAPES and not Path(name_or_folder).is_dir():
        return SHAPES[name_or_folder]
    return read_model_config(fetch_model(name_or_folder, weights=False))
