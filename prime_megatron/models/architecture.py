"""The shape of a supported model, read from its Hugging Face `config.json` without importing torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prime_megatron.errors import UserError
from prime_megatron.models.families import FAMILIES
from prime_megatron.models.rope import read_rope
from prime_megatron.settings.parallel import ParallelConfig

MAX_EXPERTS = 255  # a replayed choice is one byte


@dataclass(frozen=True)
class Architecture:
    """A decoder with RMSNorm, rotary positions, grouped-query attention, and a SwiGLU MLP or many of them."""

    family: str
    layers: int
    hidden_size: int
    mlp_size: int
    """Of one expert, if there are experts."""
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    qkv_bias: bool
    attention_output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    sliding_window: int | None
    rope_frequencies: tuple[float, ...]
    """Radians per position for each of a head's `head_size / 2` pairs, scaling included."""
    attention_scale: float
    experts: int = 0
    experts_per_token: int = 0
    renormalise_experts: bool = False
    """Whether the chosen experts' weights are made to sum to 1."""

    @classmethod
    def from_folder(cls, folder: Path) -> "Architecture":
        return cls.from_config(read_model_config(folder))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Architecture":
        family = config.get("model_type")
        if family not in FAMILIES:
            raise UserError(f"the model's architecture is {family!r}; the supported ones are {', '.join(FAMILIES)}")
        described = FAMILIES[family]
        config = {**described.defaults, **config}

        def has(bias: bool | str) -> bool:
            return bool(config.get(bias)) if isinstance(bias, str) else bias

        if config.get("hidden_act", "silu") != "silu":
            raise UserError(f"the model's hidden_act is {config['hidden_act']!r}; only 'silu' is supported")
        if config.get("quantization_config"):
            raise UserError("the model is quantised (quantization_config); training needs unquantised weights")
        mlp_key = described.experts.size_key if described.experts else "intermediate_size"
        sizes = ("num_hidden_layers", "hidden_size", mlp_key, "num_attention_heads", "vocab_size")
        if missing := [key for key in (*sizes, "max_position_embeddings") if not isinstance(config.get(key), int)]:
            raise UserError(f"the model's config.json lacks a whole number for {', '.join(missing)}")
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        rope = read_rope(config, head_size)
        return cls(
            family=family,
            layers=config["num_hidden_layers"],
            hidden_size=config["hidden_size"],
            mlp_size=config[mlp_key],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=head_size,
            vocab_size=config["vocab_size"],
            max_positions=rope.max_positions,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            qkv_bias=has(described.qkv_bias),
            attention_output_bias=has(described.attention_output_bias),
            mlp_bias=has(described.mlp_bias),
            qk_norm=described.qk_norm,
            sliding_window=described.sliding_window(config),
            rope_frequencies=rope.frequencies,
            attention_scale=head_size**-0.5 * rope.attention_factor**2,
            **(_experts(config) if described.experts else {}),
        )

    @property
    def context_length(self) -> int:
        """The longest sequence that full attention computes as the model was trained."""
        return min(self.max_positions, self.sliding_window or self.max_positions)

    def usable_length(self, limit: int | None) -> int:
        return min(self.context_length, limit or self.context_length)

    def check_length(self, tokens: int) -> None:
        if tokens <= self.context_length:
            return
        limit = "max_position_embeddings" if self.context_length == self.max_positions else "sliding_window"
        remedy = " (sliding windows are not supported)" if limit[0] == "s" else ", or see model.config_overrides"
        raise UserError(
            f"data.max_prompt_length + data.max_response_length is {tokens} tokens, beyond the model's {limit} of "
            f"{self.context_length}; lower them{remedy}"
        )

    def tensor_sizes(self) -> list[int]:
        """The tensor-parallel sizes that split this model evenly."""
        common = math.gcd(self.heads, self.kv_heads, self.mlp_size)
        return [size for size in range(1, common + 1) if common % size == 0]

    def engine_sizes(self, ranks: int) -> list[int]:
        """The values of `rollout.tensor_parallel` that vLLM takes. Unlike the trainer, it can copy KV heads."""
        common = math.gcd(ranks, self.heads, self.mlp_size)
        sizes = (size for size in range(1, common + 1) if common % size == 0)
        return [size for size in sizes if 0 in (self.kv_heads % size, size % self.kv_heads)]

    def check_layout(self, layout: ParallelConfig, section: str = "parallel") -> None:
        if error := self.layout_error(layout, section):
            raise UserError(error)

    def layout_error(self, layout: ParallelConfig, section: str = "parallel") -> str | None:
        """Why this model cannot be split that way, if it cannot."""
        tensor, pipeline, context = layout.tensor, layout.pipeline, layout.context
        if tensor not in self.tensor_sizes() or pipeline > self.layers:
            return (
                f"a model with {self.heads} heads, {self.kv_heads} KV heads, MLP size {self.mlp_size} and "
                f"{self.layers} layers cannot be split into {section}.tensor={tensor}, {section}.pipeline={pipeline}. "
                f"These work: {section}.tensor in {self.tensor_sizes()}, {section}.pipeline from 1 to {self.layers}"
            )
        if self.heads % (tensor * context):
            return f"{section}.tensor={tensor} × {section}.context={context} must divide the model's {self.heads} heads"
        if self.experts % layout.expert:
            return f"{section}.expert={layout.expert} must divide the model's {self.experts} experts"
        if self.experts and tensor > 1 and not layout.sequence:
            return f"a model with experts needs {section}.sequence=true when {section}.tensor is above 1"
        return None

    def layers_per_stage(self, pipeline: int) -> list[int]:
        """Spare layers go to the earlier stages, since the last one also runs the head."""
        return [self.layers // pipeline + (stage < self.layers % pipeline) for stage in range(pipeline)]

    def padded_vocab_size(self, tensor: int) -> int:
        """Each rank's share is a multiple of 64 rows, which keeps the head's matmul aligned."""
        return math.ceil(self.vocab_size / (64 * tensor)) * 64 * tensor


def read_model_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the model's config {path}: {error}") from error


def _experts(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 and 5 name their number differently."""
    count, chosen = config.get("num_local_experts") or config.get("num_experts"), config.get("num_experts_per_tok")
    if not (isinstance(count, int) and isinstance(chosen, int) and 1 <= chosen <= count <= MAX_EXPERTS):
        raise UserError(f"the model takes {chosen} of {count} experts; from 1 to {MAX_EXPERTS} experts are supported")
    for key, supported in {"mlp_only_layers": [], "decoder_sparse_step": 1, "attention_bias": False}.items():
        if (config.get(key) or supported) != supported:
            raise UserError(f"the model has experts and {key}={config[key]}, which is not supported")
    return {"experts": count, "experts_per_token": chosen, "renormalise_experts": bool(config["norm_topk_prob"])}
