"""The tensors of a model in Hugging Face's naming: the one form in which weights enter and leave the trainer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple

from prime_megatron.models.architecture import Architecture
from prime_megatron.models.families import FAMILIES

# `classifier` is transformers' two-class token classification; `mlp_classifier` is Qwen2.5-Math-PRM's two layers.
Head = Literal["language", "classifier", "mlp_classifier"]
EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    split: int | None
    """The dimension that tensor parallelism splits, if any."""
    layer: int
    """The layer on whose pipeline stage it lives."""
    expert: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's shape, and the frozen model that it belongs to."""

    rank: int
    alpha: float
    base: str
    """The base model's name on the hub, or its absolute path."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class LayerModule(NamedTuple):
    """A module of a Megatron layer, which fuses one or more of Hugging Face's."""

    parts: Mapping[str, tuple[int, ...]]
    """The weights' shapes, by Hugging Face's module names."""
    split: int | None = None
    bias: bool | None = None
    """Whether a linear has a bias. It is None for a norm or a router."""
    experts: int = 0
    """The number of experts among which `parts` are divided equally, in order. It is 0 for a dense module."""


def layer_modules(model: Architecture) -> dict[str, LayerModule]:
    """Describe a layer by Megatron's names, for loading, sharding, checkpoints, the embedded engine and `plan`."""
    hidden = model.hidden_size
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    qkv = {f"self_attn.{name}_proj": (size, hidden) for name, size in {"q": queries, "k": keys, "v": keys}.items()}
    qk_norms = {f"self_attention.{x}_layernorm": LayerModule({f"self_attn.{x}_norm": (model.head_size,)}) for x in "qk"}
    return {
        "input_layernorm": LayerModule({"input_layernorm": (hidden,)}),
        "pre_mlp_layernorm": LayerModule({"post_attention_layernorm": (hidden,)}),
        **(qk_norms if model.qk_norm else {}),
        "self_attention.linear_qkv": LayerModule(qkv, 0, model.qkv_bias),
        "self_attention.linear_proj": LayerModule(
            {"self_attn.o_proj": (hidden, queries)}, 1, model.attention_output_bias
        ),
        **_mlp_modules(model),
    }


def _mlp_modules(model: Architecture) -> dict[str, LayerModule]:
    wide, narrow = (model.mlp_size, model.hidden_size), (model.hidden_size, model.mlp_size)
    if not (names := FAMILIES[model.family].experts):
        return {
            "mlp.linear_fc1": LayerModule({"mlp.gate_proj": wide, "mlp.up_proj": wide}, 0, model.mlp_bias),
            "mlp.linear_fc2": LayerModule({"mlp.down_proj": narrow}, 1, model.mlp_bias),
        }
    (*gate_up, down), count = names.gate_up_down, model.experts
    experts = [f"{names.module}.experts.{number}" for number in range(count)]
    return {
        "mlp.router": LayerModule({f"{names.module}.gate": (count, model.hidden_size)}),
        "mlp.experts.linear_fc1": LayerModule({f"{e}.{x}": wide for e in experts for x in gate_up}, 0, False, count),
        "mlp.experts.linear_fc2": LayerModule({f"{e}.{down}": narrow for e in experts}, 1, False, count),
    }


def adapted_modules(model: Architecture) -> dict[str, LayerModule]:
    """Return the modules that LoRA adapts: every projection except those of experts."""
    modules = layer_modules(model).items()
    return {name: module for name, module in modules if module.split is not None and not module.experts}


def adapter_specs(model: Architecture, rank: int) -> list[TensorSpec]:
    """Describe LoRA's factors under PEFT's names, without their prefix. A factor is split where its projection is."""
    specs = []
    for layer, module in product(range(model.layers), adapted_modules(model).values()):
        for name, (outputs, inputs) in module.parts.items():
            for factor, shape, side in (("A", (rank, inputs), 1), ("B", (outputs, rank), 0)):
                split = side if module.split == side else None
                specs.append(TensorSpec(f"model.layers.{layer}.{name}.lora_{factor}.weight", shape, split, layer))
    return specs


def tensor_specs(model: Architecture, head: Head = "language") -> list[TensorSpec]:
    hidden, modules = model.hidden_size, layer_modules(model).values()
    specs = [TensorSpec(EMBEDDING, (model.vocab_size, hidden), 0, 0)]
    for layer, (parts, split, bias, experts) in product(range(model.layers), modules):
        for number, (name, shape) in enumerate(parts.items()):
            expert = number * experts // len(parts) if experts else None
            specs.append(TensorSpec(f"model.layers.{layer}.{name}.weight", shape, split, layer, expert))
            if bias:
                specs.append(
                    TensorSpec(f"model.layers.{layer}.{name}.bias", shape[:1], 0 if split == 0 else None, layer)
                )

    last = model.layers - 1
    specs.append(TensorSpec("model.norm.weight", (hidden,), None, last))
    if head == "language":
        return specs if model.tied_embeddings else [*specs, TensorSpec(LM_HEAD, (model.vocab_size, hidden), 0, last)]
    for name, outputs in ({"score": 2} if head == "classifier" else {"score.0": hidden, "score.2": 2}).items():
        specs.append(TensorSpec(f"{name}.weight", (outputs, hidden), None, last))
        specs.append(TensorSpec(f"{name}.bias", (outputs,), None, last))
    return specs


def buckets(specs: Sequence[TensorSpec]) -> Iterator[list[TensorSpec]]:
    """Group consecutive tensors to be sent together. No group is larger than the largest tensor."""
    capacity, size = max(spec.size for spec in specs), 0
    bucket: list[TensorSpec] = []
    for spec in specs:
        if size + spec.size > capacity:
            yield bucket
            bucket, size = [], 0
        bucket.append(spec)
        size += spec.size
    yield bucket
