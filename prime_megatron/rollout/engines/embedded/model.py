"""The decoder's forward pass. Attention is left to the caller, who knows where the keys are."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.kernels.experts import grouped_linear, route
from prime_megatron.models.architecture import Architecture
from prime_megatron.rollout.engines.embedded.weights import Experts, Layer, Weights

Attend = Callable[[int, Tensor, Tensor], Tensor]
"""(layer, scaled queries [T, heads, D], keys then values [T, 2 * kv_heads, D]) -> [T, heads * D]"""


class Decoder:
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.architecture = architecture
        self.weights = weights
        self.dtype, self.device = weights.embedding.dtype, weights.embedding.device
        self._frequencies = torch.tensor(architecture.rope_frequencies, dtype=torch.float32, device=self.device)
        # Per head of the fused projection: queries turn and take the softmax's scale, keys turn, values stay.
        heads, kv_heads = architecture.heads, architecture.kv_heads
        scales = [architecture.attention_scale] * heads + [1.0] * 2 * kv_heads
        self._scales = torch.tensor(scales, device=self.device)[:, None]
        self._turning = torch.tensor([1.0] * (heads + kv_heads) + [0.0] * kv_heads, device=self.device)[:, None]
        self.chosen_experts: list[Tensor] = []
        """The experts that the last pass chose: [T, experts per token] for each layer."""

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Run the layers on tokens [T], and return their hidden states [T, hidden size]."""
        angles = positions[:, None, None] * self._frequencies
        turns = torch.polar(self._scales, angles * self._turning)  # [T, heads + 2 * kv_heads, D / 2]
        hidden = F.embedding(tokens, self.weights.embedding)
        self.chosen_experts = []
        for index, layer in enumerate(self.weights.layers):
            queries, keys_values = self._project(layer, self._norm(hidden, layer.attention_norm), turns)
            hidden += layer.output(attend(index, queries, keys_values))
            normed = self._norm(hidden, layer.mlp_norm)
            if isinstance(layer.mlp, Experts):
                hidden += self._mix(layer.mlp, normed)
            else:
                hidden += layer.mlp.down(self._swiglu(layer.mlp.gate_up(normed)))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.weights.head(self._norm(hidden, self.weights.norm))

    def _mix(self, experts: Experts, x: Tensor) -> Tensor:
        shape = self.architecture
        chosen, weights = route(x, experts.router, shape.experts_per_token, shape.renormalise_experts)
        self.chosen_experts.append(chosen)
        order, counts = chosen.flatten().argsort(stable=True), chosen.flatten().bincount(minlength=shape.experts)
        matmul = partial(grouped_linear, counts=counts, backend="grouped")
        activations = self._swiglu(matmul(x[order // shape.experts_per_token], experts.gate_up))
        outputs = matmul(activations.mul_(weights.flatten()[order, None].to(x.dtype)), experts.down)
        return torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape).sum(1)

    def _project(self, layer: Layer, x: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.architecture.heads
        qkv = layer.qkv(x).view(len(x), -1, self.architecture.head_size).float()
        if layer.qk_norm is not None:
            qk = qkv[:, : len(layer.qk_norm)]
            torch.mul(torch.rms_norm(qk, qk.shape[-1:], None, self.architecture.norm_eps), layer.qk_norm, out=qk)
        qkv.view(torch.complex64).mul_(turns)
        return qkv[:, :heads].to(self.dtype).contiguous(), qkv[:, heads:].to(self.dtype).contiguous()

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], weight, self.architecture.norm_eps)

    def _swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=1)
        return F.silu(gate).mul_(up)
