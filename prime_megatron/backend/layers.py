"""What fills Megatron's layer spec when TransformerEngine does not.

Megatron's own local modules refuse sequence parallelism and packed sequences.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, all_to_all
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from prime_megatron.kernels.attention import Segments, packed_attention
from prime_megatron.kernels.choice import Kernels
from prime_megatron.kernels.elementwise import rms_norm, rotate, swiglu


@dataclass
class LayerConfig(TransformerConfig):
    kernels: Kernels = field(default_factory=Kernels)
    renormalise_experts: bool = False


@dataclass(frozen=True)
class Routing:
    """For the routers, of the tokens that this rank has between the layers."""

    replayed: Tensor | None
    """[T, layers, experts per token]: each expert's number plus 1, or 0 to let the router choose."""
    counted: Tensor
    """[T]"""
    load: Tensor
    """[layers, experts]: the routers write here how many counted tokens each expert gets."""


@dataclass
class PackLayout(PackedSeqParams):
    """Rides through Megatron's layers to `PackedAttention`. Megatron's RoPE cannot follow a shared prompt."""

    segments: Segments | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    routing: Routing | None = None


class RMSNorm(torch.nn.Module):
    def __init__(self, config: LayerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps, self.backend = eps, config.kernels.elementwise
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        # Each rank sees a part of the tokens, so Megatron has to sum this gradient over them.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, backend=self.backend)


class SwiGLU(torch.nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.backend = config.kernels.elementwise

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return swiglu(gate_and_up, backend=self.backend)


class PackedAttention(torch.nn.Module):
    def __init__(self, config: LayerConfig, pg_collection: ProcessGroupCollection, **_: Any) -> None:
        super().__init__()
        self.scale, self.kernels, self.context_group = config.softmax_scale, config.kernels, pg_collection.cp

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
        assert layout.segments is not None and layout.cos is not None and layout.sin is not None
        q, k = (rotate(x, layout.cos, layout.sin, backend=self.kernels.elementwise) for x in (q, k))
        size = q.shape[-1]
        if spare := -size % 8 if q.is_cuda else 0:  # the GPU kernels take no other sizes, and zeros change no score
            q, k, v = (F.pad(x, (0, spare)) for x in (q, k, v))
        mixed = packed_attention(q, k, v, layout.segments, scale=self.scale, backend=self.kernels.attention)
        return mixed[..., :size] if spare else mixed


def local_block(layers: int, qk_norm: bool, experts: Any) -> TransformerBlockSubmodules:
    attention = SelfAttentionSubmodules(
        linear_qkv=ColumnParallelLinear,
        core_attention=PackedAttention,
        linear_proj=RowParallelLinear,
        q_layernorm=RMSNorm if qk_norm else None,
        k_layernorm=RMSNorm if qk_norm else None,
    )
    mlp = MLPSubmodules(linear_fc1=ColumnParallelLinear, activation_func=SwiGLU, linear_fc2=RowParallelLinear)
    layer = TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=RMSNorm,
        mlp=experts or ModuleSpec(MLP, submodules=mlp),
        mlp_bda=get_bias_dropout_add,
    )
    return TransformerBlockSubmodules([ModuleSpec(TransformerLayer, submodules=layer)] * layers, layer_norm=RMSNorm)
