"""What a family's description consists of, and the parts that most families' layers share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from prime_megatron.errors import UserError
from prime_megatron.models.layer import Attention, Experts, Layer, Mlp, Rope
from prime_megatron.models.rope import read_rope

HfConfig = Mapping[str, Any]
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class ExpertNames:
    """How a family with a mixture of experts names its parts."""

    module: str
    gate_up_down: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacked: bool = False
    """Whether its published files hold a layer's experts in two tensors, `gate_up_proj` and `down_proj`."""


@dataclass(frozen=True)
class VisionWrapper:
    """How a family's text model lies inside a vision checkpoint, whose config.json has it as `text_config`."""

    model_type: str
    prefixes: Mapping[str, str]
    """For the start of a text-only model's tensor name, what the published files have in its place."""


@dataclass(frozen=True)
class Family:
    """A family of decoders with RMSNorm and grouped-query attention."""

    class_prefix: str
    """The start of the family's class names in transformers, as in `LlamaForCausalLM`."""
    defaults: HfConfig
    """The values that transformers assumes for keys that a config.json lacks."""
    layer: Callable[[HfConfig, int], Layer]
    """Describes the layer of an index, from a config with the defaults filled in."""
    # A bias is always there, never there, or there if this key of config.json says so.
    qkv_bias: bool | str = False
    attention_output_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool = False
    zero_centered_norms: bool = False
    """Whether a norm multiplies by 1 + its weight."""
    scales_embedding: bool = False
    """Whether embeddings are multiplied by the square root of the hidden size."""
    experts: ExpertNames | None = None
    vision: VisionWrapper | None = None
    untrained: tuple[str, ...] = ()
    """The starts of the names of tensors that the text model does not use. An export keeps them as they were."""
    standardise: Callable[[HfConfig], HfConfig] = lambda config: config
    """Rewrites a config in one form, where published ones say the same thing in several."""


def whole_number(config: HfConfig, key: str) -> int:
    if type(value := config.get(key)) is not int or value < 1:
        raise UserError(f"the model's config.json lacks a whole number for {key}, of 1 or more")
    return value


def require(config: HfConfig, supported: Mapping[str, Any]) -> None:
    """Refuse a config that sets any of these keys to another value than the supported one."""
    for key, value in supported.items():
        if config.get(key) not in (None, value):
            raise UserError(f"the model has {key}={config[key]!r:.80}, which is not supported")


def head_size(config: HfConfig) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def listed(config: HfConfig, key: str, index: int, default: Any, supported: tuple[Any, ...]) -> Any:
    """Return a layer's entry in one of the config's lists, such as `layer_types`, or `default` if it has no list."""
    if (entries := config.get(key)) is None:
        return default
    if not isinstance(entries, list) or len(entries) < config["num_hidden_layers"]:
        raise UserError(f"the model's {key} must have an entry for each of its {config['num_hidden_layers']} layers")
    if entries[index] not in supported:
        raise UserError(f"the model's {key} has {entries[index]!r:.80}; this family supports {list(supported)}")
    return entries[index]


def attention(config: HfConfig, *, sliding: bool = False, rotates: bool = True, partial: bool = False) -> Attention:
    """Describe attention with the config's RoPE. It has the config's window if `sliding`, and if that is not null."""
    size = head_size(config)
    rope = read_rope(config, size, partial)
    window = whole_number(config, "sliding_window") if sliding and config.get("sliding_window") is not None else None
    if not rotates:
        return Attention(size**-0.5, None, window)
    if 2 * len(rope.frequencies) < size:
        return Attention(size**-0.5, Rope(rope.frequencies, rope.attention_factor), window)
    return Attention(size**-0.5 * rope.attention_factor**2, Rope(rope.frequencies), window)


def swiglu(config: HfConfig) -> Mlp:
    require(config, {"hidden_act": "silu"})
    return Mlp(whole_number(config, "intermediate_size"))


def experts(config: HfConfig, size_key: str, shared_size: int = 0) -> Experts:
    """Describe a layer's experts. transformers 4 and 5 name their number differently."""
    require(config, {"hidden_act": "silu", "mlp_only_layers": [], "decoder_sparse_step": 1, "attention_bias": False})
    count = whole_number(config, "num_local_experts" if config.get("num_local_experts") else "num_experts")
    chosen = whole_number(config, "num_experts_per_tok")
    return Experts(whole_number(config, size_key), count, chosen, bool(config["norm_topk_prob"]), shared_size)
