"""The tensors of a model in Hugging Face's naming: the one form in which weights enter and leave the trainer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from prime_megatron.models.architecture import Architecture
from prime_megatron.models.families import FAMILIES
from prime_megatron.models.layer import Attention, DeltaNet, Experts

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
    sections: tuple[int, ...] = ()
    """If the rows are several tensors in one, such as q, k and v, their sizes. A rank has its share of each."""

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


@dataclass(frozen=True)
class LayerModule:
    """A module of a Megatron layer, which fuses one or more of Hugging Face's."""

    parts: Mapping[str, tuple[int, ...]]
    """The weights' shapes, by Hugging Face's module names."""
    split: int | None = None
    bias: bool | None = None
    """Whether a linear has a bias. It is None for all else, such as a norm or a router."""
    experts: int = 0
    """The number of experts among which `parts` are divided equally, in order. It is 0 for a dense module."""
    sections: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The `TensorSpec.sections` of the parts that have some."""
    bare: bool = False
    """Whether this is a parameter that is no module's `weight`. Its part is then the whole name of a tensor."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.parts, self.split, self.bias, self.experts))


def layer_modules(model: Architecture, index: int = 0) -> dict[str, LayerModule]:
    """Describe a layer's tensors by Megatron's names, for loading, sharding, checkpoints, the engines and `plan`."""
    layer = model.stack[index]
    norms = {"input_layernorm": "input_layernorm", "pre_mlp_layernorm": "post_attention_layernorm"}
    if layer.post_norms:
        norms["self_attention.post_norm"] = "post_attention_layernorm"
        norms |= {"pre_mlp_layernorm": "pre_feedforward_layernorm", "mlp.post_norm": "post_feedforward_layernorm"}
    modules = {name: LayerModule({part: (model.hidden_size,)}) for name, part in norms.items()}
    if isinstance(layer.attention, Attention):
        modules |= _attention_modules(model, layer.attention)
    else:
        modules |= _delta_net_modules(model.hidden_size, layer.attention)
    if isinstance(layer.mlp, Experts):
        return modules | _expert_modules(model, layer.mlp)
    return modules | _mlp_modules("mlp", "mlp", model, layer.mlp.size)


def _attention_modules(model: Architecture, attention: Attention) -> dict[str, LayerModule]:
    hidden, queries, keys = model.hidden_size, model.heads * model.head_size, model.kv_heads * model.head_size
    sizes = {"q": 2 * queries if attention.gated else queries, "k": keys, "v": keys}
    qkv = {f"self_attn.{name}_proj": (size, hidden) for name, size in sizes.items()}
    qk_norms = {f"self_attention.{x}_layernorm": LayerModule({f"self_attn.{x}_norm": (model.head_size,)}) for x in "qk"}
    return {
        **(qk_norms if model.qk_norm else {}),
        "self_attention.linear_qkv": LayerModule(qkv, 0, model.qkv_bias),
        "self_attention.linear_proj": LayerModule(
            {"self_attn.o_proj": (hidden, queries)}, 1, model.attention_output_bias
        ),
    }


def _delta_net_modules(hidden: int, net: DeltaNet) -> dict[str, LayerModule]:
    sizes = {"qkv": net.conv_width, "z": net.value_width, "b": net.value_heads, "a": net.value_heads}
    inputs = {f"linear_attn.in_proj_{name}": (size, hidden) for name, size in sizes.items()}
    qkv, conv = (net.key_width, net.key_width, net.value_width), "linear_attn.conv1d"
    return {
        "self_attention.in_proj": LayerModule(inputs, 0, False, sections={"linear_attn.in_proj_qkv": qkv}),
        "self_attention.conv1d": LayerModule({conv: (net.conv_width, 1, net.conv_size)}, 0, sections={conv: qkv}),
        "self_attention.dt_bias": LayerModule({"linear_attn.dt_bias": (net.value_heads,)}, 0, bare=True),
        "self_attention.A_log": LayerModule({"linear_attn.A_log": (net.value_heads,)}, 0, bare=True),
        "self_attention.out_norm": LayerModule({"linear_attn.norm": (net.value_size,)}),
        "self_attention.out_proj": LayerModule({"linear_attn.out_proj": (hidden, net.value_width)}, 1, False),
    }


def _mlp_modules(name: str, part: str, model: Architecture, size: int) -> dict[str, LayerModule]:
    """Describe the MLP that Megatron calls `name`, and Hugging Face `part`."""
    wide, narrow = (size, model.hidden_size), (model.hidden_size, size)
    return {
        f"{name}.linear_fc1": LayerModule({f"{part}.gate_proj": wide, f"{part}.up_proj": wide}, 0, model.mlp_bias),
        f"{name}.linear_fc2": LayerModule({f"{part}.down_proj": narrow}, 1, model.mlp_bias),
    }


def _expert_modules(model: Architecture, mixture: Experts) -> dict[str, LayerModule]:
    names, hidden = FAMILIES[model.family].experts, model.hidden_size
    assert names, f"the family {model.family} must say how it names its experts"
    (*gate_up, down), count = names.gate_up_down, mixture.count
    wide, narrow = (mixture.size, hidden), (hidden, mixture.size)
    experts = [f"{names.module}.experts.{number}" for number in range(count)]
    modules = {
        "mlp.router": LayerModule({f"{names.module}.gate": (count, hidden)}),
        "mlp.experts.linear_fc1": LayerModule({f"{e}.{x}": wide for e in experts for x in gate_up}, 0, False, count),
        "mlp.experts.linear_fc2": LayerModule({f"{e}.{down}": narrow for e in experts}, 1, False, count),
    }
    if mixture.shared_size:
        shared = f"{names.module}.shared_expert"
        modules |= _mlp_modules("mlp.shared_experts", shared, model, mixture.shared_size)
        modules["mlp.shared_experts.gate_weight"] = LayerModule({f"{shared}_gate.weight": (1, hidden)}, bare=True)
    return modules


def adapted_modules(model: Architecture, index: int = 0) -> dict[str, LayerModule]:
    """Return the modules of a layer that LoRA adapts: every projection except those of a mixture of experts."""
    has_experts = isinstance(model.stack[index].mlp, Experts)
    return {
        name: module
        for name, module in layer_modules(model, index).items()
        if module.bias is not None and not (has_experts and name.startswith("mlp."))
    }


def adapter_specs(model: Architecture, rank: int) -> list[TensorSpec]:
    """Describe LoRA's factors under PEFT's names, without their prefix. A factor is split where its projection is."""
    specs = []
    for layer in range(model.layers):
        for module in adapted_modules(model, layer).values():
            for part, (outputs, inputs) in module.parts.items():
                name, sections = f"model.layers.{layer}.{part}", module.sections.get(part, ())
                a_split, b_split = (side if module.split == side else None for side in (1, 0))
                specs.append(TensorSpec(f"{name}.lora_A.weight", (rank, inputs), a_split, layer))
                specs.append(TensorSpec(f"{name}.lora_B.weight", (outputs, rank), b_split, layer, None, sections))
    return specs


def _module_specs(module: LayerModule, layer: int) -> Iterator[TensorSpec]:
    for number, (part, shape) in enumerate(module.parts.items()):
        name, sections = f"model.layers.{layer}.{part}", module.sections.get(part, ())
        expert = number * module.experts // len(module.parts) if module.experts else None
        yield TensorSpec(name if module.bare else f"{name}.weight", shape, module.split, layer, expert, sections)
        if module.bias:
            yield TensorSpec(f"{name}.bias", shape[:1], 0 if module.split == 0 else None, layer)


def tensor_specs(model: Architecture, head: Head = "language") -> list[TensorSpec]:
    """Describe a model's tensors under the names of a text-only model, even if it lies in a vision checkpoint."""
    hidden = model.hidden_size
    specs = [TensorSpec(EMBEDDING, (model.vocab_size, hidden), 0, 0)]
    for layer in range(model.layers):
        for module in layer_modules(model, layer).values():
            specs += _module_specs(module, layer)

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
