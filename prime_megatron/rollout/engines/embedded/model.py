"""The forward pass of every family, layer by layer as its description says.

Whatever mixes one token with others is left to the caller, who knows where the keys and the states are.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.kernels.experts import grouped_linear, route
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.layer import Attention
from prime_megatron.rollout.engines.embedded.recurrence import DeltaInputs, Recurrence
from prime_megatron.rollout.engines.embedded.weights import (
    AttentionWeights,
    DeltaNetWeights,
    ExpertWeights,
    MlpWeights,
    Weights,
)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


class EarlierTokens(Protocol):
    """The earlier tokens of a pass's sequences. `layer` counts among the layers of its kind."""

    def attend(self, layer: int, queries: Tensor, keys_values: Tensor, window: int | None) -> Tensor:
        """Turn scaled queries [T, heads, D] and keys then values [T, 2 * kv_heads, D] into [T, heads * D]."""

    def recur(self, layer: int, recurrence: Recurrence, inputs: DeltaInputs) -> Tensor:
        """Run a DeltaNet layer's recurrence from each sequence's state: [T, value heads, value size]."""


class Decoder:
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.architecture = architecture
        self.weights = weights
        self.dtype, self.device = weights.embedding.dtype, weights.embedding.device
        mixers = [layer.attention for layer in weights.layers]
        attentions = [each.shape for each in mixers if isinstance(each, AttentionWeights)]
        self.attention_layers = len(attentions)
        self.recurrences = [each.recurrence for each in mixers if isinstance(each, DeltaNetWeights)]
        self._kinds = list(dict.fromkeys(attentions))
        self._rotations = [self._rotation(kind) for kind in self._kinds]
        self._kind_of_layer = [self._kinds.index(each) for each in attentions]
        self.windows = {kind.window for kind in self._kinds}
        self.chosen_experts: list[Tensor] = []
        """The experts that the last pass chose: [T, experts per token] for each layer."""

    def hidden_states(self, tokens: Tensor, positions: Tensor, context: EarlierTokens) -> Tensor:
        """Run the layers on tokens [T], and return their hidden states [T, hidden size]."""
        turns = [torch.polar(scales, positions[:, None, None] * speeds) for scales, speeds in self._rotations]
        hidden = F.embedding(tokens, self.weights.embedding)
        if self.architecture.embedding_scale != 1:
            hidden *= hidden.new_full((), self.architecture.embedding_scale)  # rounded, as in transformers
        self.chosen_experts, attended = [], 0
        for index, layer in enumerate(self.weights.layers):
            normed = self._norm(hidden, layer.attention_norm)
            if isinstance(layer.attention, AttentionWeights):
                mixed = self._attend(layer.attention, normed, attended, turns[self._kind_of_layer[attended]], context)
                attended += 1
            else:
                mixed = self._recur(layer.attention, normed, index - attended, context)
            hidden += self._norm(mixed, layer.after_attention_norm)
            normed = self._norm(hidden, layer.mlp_norm)
            output = self._mlp(layer.mlp, normed) if isinstance(layer.mlp, MlpWeights) else self._mix(layer.mlp, normed)
            hidden += self._norm(output, layer.after_mlp_norm)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.weights.head(self._norm(hidden, self.weights.norm))

    def _rotation(self, attention: Attention) -> tuple[Tensor, Tensor]:
        """Return a factor and the radians per position for each pair of the fused projection: [its heads, D / 2].

        Queries turn and take the softmax's scale, keys turn, and values stay, as do the pairs that RoPE leaves out.
        """
        shape = self.architecture
        scales = torch.ones(shape.heads + 2 * shape.kv_heads, shape.head_size // 2)
        speeds = torch.zeros_like(scales)
        if rope := attention.rope:
            turning = slice(shape.heads + shape.kv_heads), slice(len(rope.frequencies))
            scales[turning], speeds[turning] = rope.magnitude, torch.tensor(rope.frequencies)
        scales[: shape.heads] *= attention.scale
        return scales.to(self.device), speeds.to(self.device)

    def _attend(
        self, weights: AttentionWeights, x: Tensor, number: int, turns: Tensor, context: EarlierTokens
    ) -> Tensor:
        heads = self.architecture.heads
        qkv = weights.qkv(x).view(len(x), -1, self.architecture.head_size).float()
        if weights.qk_norm is not None:
            qk = qkv[:, : len(weights.qk_norm)]
            torch.mul(torch.rms_norm(qk, qk.shape[-1:], None, self.architecture.norm_eps), weights.qk_norm, out=qk)
        qkv.view(torch.complex64).mul_(turns)
        queries, keys_values = qkv[:, :heads].to(self.dtype).contiguous(), qkv[:, heads:].to(self.dtype).contiguous()
        mixed = context.attend(number, queries, keys_values, weights.shape.window)
        return weights.output(mixed * weights.gate(x).sigmoid() if weights.gate else mixed)

    def _recur(self, weights: DeltaNetWeights, x: Tensor, number: int, context: EarlierTokens) -> Tensor:
        shape = weights.recurrence.shape
        widths = [shape.conv_width, shape.value_width, shape.value_heads, shape.value_heads]
        qkv, gate, beta, rate = weights.input(x).split(widths, dim=1)
        log_decay = F.softplus(rate + weights.rate_bias) * weights.log_decay_per_rate
        mixed = context.recur(number, weights.recurrence, DeltaInputs(qkv, log_decay, beta.float().sigmoid()))
        return weights.output((self._norm(mixed, weights.norm).flatten(1) * F.silu(gate.float())).to(self.dtype))

    def _mlp(self, weights: MlpWeights, x: Tensor) -> Tensor:
        return weights.down(_gated(weights.gate_up(x), weights.activation))

    def _mix(self, experts: ExpertWeights, x: Tensor) -> Tensor:
        shape = experts.shape
        chosen, weights = route(x, experts.router, shape.per_token, shape.renormalise)
        self.chosen_experts.append(chosen)
        order, counts = chosen.flatten().argsort(stable=True), chosen.flatten().bincount(minlength=shape.count)
        matmul = partial(grouped_linear, counts=counts, backend="grouped")
        activations = _gated(matmul(x[order // shape.per_token], experts.gate_up), "silu")
        outputs = matmul(activations.mul_(weights.flatten()[order, None].to(x.dtype)), experts.down)
        mixed = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape).sum(1)
        if shared := experts.shared:
            mixed += self._mlp(shared.mlp, x) * F.linear(x, shared.gate).sigmoid()
        return mixed

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        """Apply a norm in the precision of its weight, if the layer has that norm."""
        if weight is None:
            return x
        if weight.dtype != x.dtype:
            return self._norm(x.to(weight.dtype), weight).to(x.dtype)
        return torch.rms_norm(x, x.shape[-1:], weight, self.architecture.norm_eps)


def _gated(x: Tensor, activation: str) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    return ACTIVATIONS[activation](gate).mul_(up)
