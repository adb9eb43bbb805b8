"""Hugging Face tensors, copied into the layout that decodes fastest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.errors import RunError
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.tensors import EMBEDDING, LM_HEAD, layer_modules, tensor_specs

# These hold heads that RoPE turns. Each head's pairs are stored side by side, so that turning is one complex product.
ROTATED = ("q_proj", "k_proj", "q_norm", "k_norm")


Linear = Callable[[Tensor], Tensor]


def _linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Make a linear layer. On a CPU its weight is packed once, which would otherwise be done in every matmul."""
    if _can_pack(weight):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
        return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
    return partial(F.linear, weight=weight, bias=bias)


def _can_pack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Experts:
    router: Tensor
    # [experts, outputs, inputs]
    gate_up: Tensor
    down: Tensor


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # [heads + kv_heads, head size]
    output: Linear
    mlp_norm: Tensor
    mlp: Mlp | Experts


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Linear


def load_weights(
    tensors: Iterator[tuple[str, Tensor]],
    architecture: Architecture,
    dtype: torch.dtype,
    device: torch.device,
) -> Weights:
    """Load tensors that come in any order. A layer is fused as soon as it is whole, so few are held twice."""
    awaited = {spec.name: spec.shape for spec in tensor_specs(architecture)}
    per_layer = sum(name.startswith("model.layers.0.") for name in awaited)
    outer: dict[str, Tensor] = {}
    parts: dict[int, dict[str, Tensor]] = {}
    layers: dict[int, Layer] = {}
    faults = []  # raised only at the end, since other ranks wait in the iterator's collectives
    for name, tensor in tensors:
        shape = awaited.pop(name, None)
        if shape != tensor.shape:
            faults.append(f"{name} has shape {tuple(tensor.shape)}, not {shape}" if shape else f"{name} is unexpected")
            continue
        copy = torch.empty(shape, dtype=dtype, device=device)
        if name.split(".")[-2] in ROTATED:
            half = architecture.head_size // 2
            copy.unflatten(0, (-1, half, 2)).copy_(tensor.unflatten(0, (-1, 2, half)).transpose(1, 2))
        else:
            copy.copy_(tensor)
        if not name.startswith("model.layers."):
            outer[name] = copy
            continue
        _, _, number, part = name.split(".", 3)
        index = int(number)
        parts.setdefault(index, {})[part] = copy
        if len(parts[index]) == per_layer:
            layers[index] = _fuse_layer(parts.pop(index), architecture)
    faults += [f"{name} is missing" for name in awaited]
    if faults:
        more = f", and {len(faults) - 3} more" * (len(faults) > 3)
        raise RunError(f"the rollout engine's weights do not fit the model: {'; '.join(faults[:3])}{more}")
    head = _linear(outer.get(LM_HEAD, outer[EMBEDDING]), None)
    return Weights(outer[EMBEDDING], [layers[index] for index in sorted(layers)], outer["model.norm.weight"], head)


def _fuse_layer(parts: dict[str, Tensor], architecture: Architecture) -> Layer:
    def joined(names: list[str]) -> Tensor:
        return torch.cat([parts[name] for name in names]) if len(names) > 1 else parts[names[0]]

    def linear(name: str) -> Linear:
        modules = list(layer_modules(architecture)[name].parts)
        bias = joined([f"{module}.bias" for module in modules]) if f"{modules[0]}.bias" in parts else None
        return _linear(joined([f"{module}.weight" for module in modules]), bias)

    def stacked(name: str) -> Tensor:
        weight = joined([f"{module}.weight" for module in layer_modules(architecture)[name].parts])
        return weight.unflatten(0, (architecture.experts, -1))

    mlp: Mlp | Experts
    if architecture.experts:
        router = stacked("mlp.router").squeeze(1).float()
        mlp = Experts(router, stacked("mlp.experts.linear_fc1"), stacked("mlp.experts.linear_fc2"))
    else:
        mlp = Mlp(linear("mlp.linear_fc1"), linear("mlp.linear_fc2"))
    qk_norm = None
    if architecture.qk_norm:
        query, key = parts["self_attn.q_norm.weight"], parts["self_attn.k_norm.weight"]
        qk_norm = torch.stack([query] * architecture.heads + [key] * architecture.kv_heads)
    return Layer(
        attention_norm=parts["input_layernorm.weight"],
        qkv=linear("self_attention.linear_qkv"),
        qk_norm=qk_norm,
        output=linear("self_attention.linear_proj"),
        mlp_norm=parts["post_attention_layernorm.weight"],
        mlp=mlp,
    )
