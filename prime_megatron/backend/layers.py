"""What fills Megatron's layer spec when TransformerEngine does not.

Megatron's own local modules refuse sequence parallelism and packed sequences.
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from prime_megatron.kernels.attention import Segments, packed_attention
from prime_megatron.kernels.choice import Kernels
from prime_megatron.kernels.elementwise import geglu, rms_norm, rotate, swiglu
from prime_megatron.models.layer import Attention, Layer, Mlp, Rope


@dataclass
class LayerConfig(TransformerConfig):
    """Megatron's config with this project's own fields. Each layer is built from a copy, filled in for its index."""

    kernels: Kernels = field(default_factory=Kernels)
    renormalise_experts: bool = False
    stack: tuple[Layer, ...] = ()
    heterogeneous_block_specs: bool = True

    def get_config_for_layer(self, layer_number: int) -> "LayerConfig":
        """Megatron calls this for each layer that it builds. Its numbers start at 1."""
        layer, config = self.stack[layer_number - 1], copy.copy(self)
        config.ffn_hidden_size = layer.mlp.size
        if isinstance(layer.mlp, Mlp) and layer.mlp.activation == "gelu_tanh":
            config.activation_func = F.gelu  # Megatron's fused GeGLU is the tanh approximation, as ours is
        if isinstance(attention := layer.attention, Attention):
            config.softmax_scale, config.attention_output_gate = attention.scale, attention.gated
            config.window_size = (attention.window - 1, 0) if attention.window else None
        return config


@dataclass(frozen=True)
class Routing:
    """For the routers, of the tokens that this rank has between the layers."""

    replayed: Tensor | None
    """[T, layers, experts per token]: each expert's number plus 1, modulo 256. A row of 0s lets the router choose."""
    counted: Tensor
    """[T]"""
    load: Tensor
    """[layers, experts]: the routers write here how many counted tokens each expert gets."""


@dataclass
class PackLayout(PackedSeqParams):
    """Rides through Megatron's layers to `PackedAttention`. Megatron's RoPE cannot follow a shared prompt."""

    segments: Segments | None = None
    rotations: dict[Rope, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """For each of the model's RoPEs, the cosines and sines of each token's angles."""
    routing: Routing | None = None


class RMSNorm(torch.nn.Module):
    def __init__(self, config: LayerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps, self.backend = eps, config.kernels.elementwise
        self.zero_centered = config.layernorm_zero_centered_gamma
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        # Each rank sees a part of the tokens, so Megatron has to sum this gradient over them.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, backend=self.backend, zero_centered=self.zero_centered)


class SwiGLU(torch.nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.backend = config.kernels.elementwise

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return swiglu(gate_and_up, backend=self.backend)


class GeGLU(SwiGLU):
    def forward(self, gate_and_up: Tensor) -> Tensor:
        return geglu(gate_and_up, backend=self.backend)


class PackedAttention(torch.nn.Module):
    def __init__(self, config: LayerConfig, layer_number: int, pg_collection: ProcessGroupCollection, **_: Any) -> None:
        super().__init__()
        attention = config.stack[layer_number - 1].attention
        assert isinstance(attention, Attention)
        self.scale, self.rope, self.window = attention.scale, attention.rope, attention.window
        self.kernels, self.context_group = config.kernels, pg_collection.cp

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: None, packed_seq_params: PackLayout, **_: Any) -> Tensor:
        """Context parallelism trades a share of the tokens for a share of the heads, and back (Ulysses)."""
        group = self.context_group
        if (ranks := group.size()) == 1:
            return self._attend(q, k, v, packed_seq_params)
        if (copies := ranks // math.gcd(ranks, k.shape[1])) > 1:
            k, v = (x.repeat_interleave(copies, 1) for x in (k, v))
        q, k, v = (all_to_all(group, x.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1)) for x in (q, k, v))
        mixed = all_to_all(group, self._attend(q, k, v, packed_seq_params))
        return mixed.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1, 2)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layout: PackLayout) -> Tensor:
        assert layout.segments is not None
        if self.rope:
            cos, sin = layout.rotations[self.rope]
            q, k = (rotate(x, cos, sin, backend=self.kernels.elementwise) for x in (q, k))
        size = q.shape[-1]
        if spare := -size % 8 if q.is_cuda else 0:  # the GPU kernels take no other sizes, and zeros change no score
            q, k, v = (F.pad(x, (0, spare)) for x in (q, k, v))
        mixed = packed_attention(
            q, k, v, layout.segments, scale=self.scale, window=self.window, backend=self.kernels.attention
        )
        return mixed[..., :size] if spare else mixed
