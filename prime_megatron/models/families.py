"""One description for each supported family. A new family is one entry here, and one parity test."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

HfConfig = Mapping[str, Any]


@dataclass(frozen=True)
class ExpertNames:
    """How a family with a mixture of experts in each layer names its parts."""

    size_key: str
    module: str
    gate_up_down: tuple[str, str, str]


@dataclass(frozen=True)
class Family:
    """A decoder with RMSNorm, rotary positions, grouped-query attention, and a SwiGLU MLP or many of them."""

    class_prefix: str
    """The start of the family's class names in transformers, as in `LlamaForCausalLM`."""
    defaults: HfConfig
    """The values that transformers assumes for keys that a config.json lacks."""
    # A bias is always there, never there, or there if this key of config.json says so.
    qkv_bias: bool | str = False
    attention_output_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool = False
    sliding_window: Callable[[HfConfig], int | None] = lambda _: None
    """Returns the sliding window that a config puts in force, if any."""
    experts: ExpertNames | None = None


def _qwen_window(config: HfConfig) -> int | None:
    if config.get("layer_types"):
        in_force = "sliding_attention" in config["layer_types"]
    else:
        in_force = config.get("max_window_layers", 28) < config["num_hidden_layers"]
    return config["sliding_window"] if config.get("use_sliding_window") and in_force else None


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
FAMILIES = {
    "llama": Family("Llama", {"max_position_embeddings": 2048}, "attention_bias", "attention_bias", "mlp_bias"),
    "mistral": Family(
        "Mistral",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        sliding_window=lambda config: config["sliding_window"],
    ),
    "qwen2": Family("Qwen2", _QWEN, qkv_bias=True, sliding_window=_qwen_window),
    "qwen3": Family(
        "Qwen3",
        _QWEN | {"head_dim": 128},
        "attention_bias",
        "attention_bias",
        qk_norm=True,
        sliding_window=_qwen_window,
    ),
    "qwen3_moe": Family(
        "Qwen3Moe",
        _QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": False},
        qk_norm=True,
        sliding_window=lambda config: config["sliding_window"] if config.get("use_sliding_window") else None,
        experts=ExpertNames("moe_intermediate_size", "mlp", ("gate_proj", "up_proj", "down_proj")),
    ),
    "mixtral": Family(
        "Mixtral",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
        | {"num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True},
        sliding_window=lambda config: config.get("sliding_window"),
        experts=ExpertNames("intermediate_size", "block_sparse_moe", ("w1", "w3", "w2")),
    ),
}
