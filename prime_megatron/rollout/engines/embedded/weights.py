"""Hugging Face tensors, copied into the layout that decodes fastest."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.errors import RunError
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.layer import Attention, DeltaNet, Experts
from prime_megatron.models.tensors import EMBEDDING, LM_HEAD, layer_modules, tensor_specs
from prime_megatron.rollout.engines.embedded.recurrence import Recurrence

Linear = Callable[[Tensor], Tensor]


def _linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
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
class AttentionWeights:
    shape: Attention
    qkv: Linear
    qk_norm: Tensor | None  # [heads + kv_heads, head size]
    gate: Linear | None
    output: Linear


@dataclass(frozen=True)
class DeltaNetWeights:
    input: Linear
    recurrence: Recurrence
    # These three are float32.
    rate_bias: Tensor
    log_decay_per_rate: Tensor
    norm: Tensor
    output: Linear


@dataclass(frozen=True)
class MlpWeights:
    gate_up: Linear
    down: Linear
    activation: str


@dataclass(frozen=True)
class SharedExpert:
    mlp: MlpWeights
    gate: Tensor


@dataclass(frozen=True)
class ExpertWeights:
    shape: Experts
    router: Tensor
    # [experts, outputs, inputs]
    gate_up: Tensor
    down: Tensor
    shared: SharedExpert | None


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor
    attention: AttentionWeights | DeltaNetWeights
    after_attention_norm: Tensor | None
    mlp_norm: Tensor
    mlp: MlpWeights | ExpertWeights
    after_mlp_norm: Tensor | None


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: list[LayerWeights]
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
    per_layer = Counter(int(name.split(".")[2]) for name in awaited if name.startswith("model.layers."))
    outer: dict[str, Tensor] = {}
    parts: dict[int, dict[str, Tensor]] = {}
    layers: dict[int, LayerWeights] = {}
    faults = []  # raised only at the end, since other ranks wait in the iterator's collectives
    for name, tensor in tensors:
        shape = awaited.pop(name, None)
        if shape != tensor.shape:
            faults.append(f"{name} has shape {tuple(tensor.shape)}, not {shape}" if shape else f"{name} is unexpected")
            continue
        copy = torch.empty(shape, dtype=dtype, device=device).copy_(tensor)
        if not name.startswith("model.layers."):
            outer[name] = copy
            continue
        _, _, number, part = name.split(".", 3)
        index = int(number)
        parts.setdefault(index, {})[part] = copy
        if len(parts[index]) == per_layer[index]:
            layers[index] = _LayerParts(parts.pop(index), architecture, index).fused()
    faults += [f"{name} is missing" for name in awaited]
    if faults:
        more = f", and {len(faults) - 3} more" * (len(faults) > 3)
        raise RunError(f"the rollout engine's weights do not fit the model: {'; '.join(faults[:3])}{more}")
    norm, head = _norm_factors(outer["model.norm.weight"], architecture), _linear(outer.get(LM_HEAD, outer[EMBEDDING]))
    return Weights(outer[EMBEDDING], [layers[index] for index in sorted(layers)], norm, head)


def _norm_factors(weight: Tensor, architecture: Architecture) -> Tensor:
    """Return what a norm multiplies by. In 16 bits, 1 + w would lose most of w."""
    return 1 + weight.float() if architecture.zero_centered_norms else weight


class _LayerParts:
    """One layer's tensors by their Hugging Face names, which are fused as `layer_modules` describes."""

    def __init__(self, tensors: dict[str, Tensor], architecture: Architecture, index: int) -> None:
        self._tensors, self._architecture = tensors, architecture
        self._layer, self._modules = architecture.stack[index], layer_modules(architecture, index)

    def fused(self) -> LayerWeights:
        attention, mlp, has_post_norms = self._layer.attention, self._layer.mlp, self._layer.post_norms
        return LayerWeights(
            attention_norm=self._norm("input_layernorm"),
            attention=self._attention(attention) if isinstance(attention, Attention) else self._delta_net(attention),
            after_attention_norm=self._norm("self_attention.post_norm") if has_post_norms else None,
            mlp_norm=self._norm("pre_mlp_layernorm"),
            mlp=self._experts(mlp) if isinstance(mlp, Experts) else self._mlp("mlp", mlp.activation),
            after_mlp_norm=self._norm("mlp.post_norm") if has_post_norms else None,
        )

    def _attention(self, attention: Attention) -> AttentionWeights:
        shape, pairs = self._architecture, len(attention.rope.frequencies) if attention.rope else 0

        def paired(heads: Tensor) -> Tensor:
            """Put the two numbers of each pair that RoPE turns side by side, so that turning is a complex product."""
            turned, rest = heads.unflatten(0, (-1, shape.head_size)).tensor_split([2 * pairs], dim=1)
            return torch.cat([turned.unflatten(1, (2, pairs)).transpose(1, 2).flatten(1, 2), rest], 1).flatten(0, 1)

        qkv, gate = [], []
        for queries, keys, values in self._weights_and_biases("self_attention.linear_qkv"):
            if attention.gated:  # each head's queries are followed by its gates
                queries, gates = (x.flatten(0, 1) for x in queries.unflatten(0, (shape.heads, 2, -1)).unbind(1))
                gate.append(gates.contiguous())
            qkv.append(torch.cat([paired(queries), paired(keys), values]))
        qk_norm = None
        if shape.qk_norm:
            query, key = (paired(self._norm(f"self_attention.{x}_layernorm")) for x in "qk")
            qk_norm = torch.stack([query] * shape.heads + [key] * shape.kv_heads)
        output = self._linear("self_attention.linear_proj")
        return AttentionWeights(attention, _linear(*qkv), qk_norm, _linear(*gate) if gate else None, output)

    def _delta_net(self, shape: DeltaNet) -> DeltaNetWeights:
        return DeltaNetWeights(
            input=self._linear("self_attention.in_proj"),
            recurrence=Recurrence(shape, self._weight("self_attention.conv1d")[:, 0].T.float().contiguous()),
            rate_bias=self._weight("self_attention.dt_bias").float(),
            log_decay_per_rate=-self._weight("self_attention.A_log").float().exp(),
            norm=self._weight("self_attention.out_norm").float(),
            output=self._linear("self_attention.out_proj"),
        )

    def _mlp(self, module: str, activation: str) -> MlpWeights:
        return MlpWeights(self._linear(f"{module}.linear_fc1"), self._linear(f"{module}.linear_fc2"), activation)

    def _experts(self, shape: Experts) -> ExpertWeights:
        gate_up, down = (self._weight(f"mlp.experts.linear_fc{n}").unflatten(0, (shape.count, -1)) for n in (1, 2))
        shared = None
        if shape.shared_size:
            mlp = self._mlp("mlp.shared_experts", "silu")
            shared = SharedExpert(mlp, self._weight("mlp.shared_experts.gate_weight"))
        return ExpertWeights(shape, self._weight("mlp.router").float(), gate_up, down, shared)

    def _norm(self, module: str) -> Tensor:
        return _norm_factors(self._weight(module), self._architecture)

    def _linear(self, module: str) -> Linear:
        return _linear(*map(_joined, self._weights_and_biases(module)))

    def _weight(self, module: str) -> Tensor:
        return _joined(self._weights_and_biases(module)[0])

    def _weights_and_biases(self, name: str) -> list[list[Tensor]]:
        """Return the weights of a module's parts, and then their biases if they have any."""
        module = self._modules[name]
        endings = [""] if module.bare else [".weight", ".bias"] if module.bias else [".weight"]
        return [[self._tensors[part + ending] for part in module.parts] for ending in endings]


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
