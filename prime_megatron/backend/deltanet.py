"""Qwen3.5's Gated DeltaNet layer over packs, under either layer spec.

Megatron's module builds the parameters and splits them over the tensor ranks. The forward pass is ours, because
Megatron's takes no packs in 0.16, and in 0.19 runs them only on a GPU, waits for it, and cannot share a prompt.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm import gated_delta_net as megatron
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from prime_megatron.backend.layers import LayerConfig, PackLayout
from prime_megatron.kernels.delta_rule import causal_convolution, gated_delta_rule
from prime_megatron.kernels.elementwise import rms_norm
from prime_megatron.kernels.segments import Segments

# Megatron's constructor refuses to run without flash-linear-attention, which only its own forward pass uses.
vars(sys.modules[megatron.GatedDeltaNet.__init__.__module__])["HAVE_FLA"] = True


class GatedDeltaNet(megatron.GatedDeltaNet):
    """Takes the place of a layer's self-attention. `in_proj` gives q, k, v, the output gate, beta and the decay."""

    conv1d: Any

    def __init__(self, config: LayerConfig, layer_number: int, pg_collection: ProcessGroupCollection, **_: Any) -> None:
        parts = megatron.GatedDeltaNetSubmodules(
            in_proj=tensor_parallel.ColumnParallelLinear, out_norm=_HeadNorm, out_proj=tensor_parallel.RowParallelLinear
        )
        super().__init__(config, parts, layer_number, pg_collection=pg_collection)
        keys, values = self.qk_dim // self.tp_size, self.v_dim // self.tp_size
        self.sections, self.backend = [keys, keys, values], config.kernels.delta_rule
        self.conv1d = _Convolution(self.conv1d.weight, self.sections, pg_collection.cp, self.backend)
        self.out_norm.tensor_group = pg_collection.tp

    def _setup_variant_attrs(self) -> None:
        """Megatron 0.19 calls this, and then insists that a kernel is set."""
        super()._setup_variant_attrs()
        self.gated_delta_rule = gated_delta_rule

    def forward(self, hidden: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any) -> tuple[Tensor, None]:
        """Context parallelism trades a share of the tokens for a share of the heads, and back, as in attention."""
        segments, group, heads = packed_seq_params.segments, self.pg_collection.cp, len(self.A_log)
        assert segments is not None
        projected = self.in_proj(hidden)[0].squeeze(1)
        qkv, gate, beta, decay = projected.split([sum(self.sections), self.sections[2], heads, heads], 1)
        log_decay = -self.A_log.float().exp() * F.softplus(decay.float() + self.dt_bias.float())
        beta = beta.sigmoid()
        if group.size() > 1:
            qkv = torch.cat([_to_heads(x, group) for x in qkv.split(self.sections, 1)], 1)
            log_decay, beta = _to_heads(log_decay, group), _to_heads(beta, group)
        q, k, v = self.conv1d(qkv, segments).split([size // group.size() for size in self.sections], 1)
        q, k = (x.unflatten(1, (-1, self.key_head_dim)) for x in (q, k))
        v = v.unflatten(1, (-1, self.value_head_dim))
        mixed = gated_delta_rule(q, k, v, log_decay, beta, segments, backend=self.backend)
        if group.size() > 1:
            mixed = tensor_parallel.all_to_all(group, mixed).unflatten(0, (group.size(), -1)).transpose(0, 1)
            mixed = mixed.flatten(1, 2)
        return self.out_proj((self.out_norm(mixed).flatten(1) * F.silu(gate))[:, None])


def _to_heads(x: Tensor, group: ProcessGroup) -> Tensor:
    """Exchange [T / ranks, columns] for [T, columns / ranks]."""
    return tensor_parallel.all_to_all(group, x.unflatten(1, (group.size(), -1)).transpose(0, 1).flatten(0, 1))


class _Convolution(nn.Module):
    """Holds the convolution's weight. Megatron waits for a module's updated weights only when that module is called."""

    def __init__(self, weight: nn.Parameter, sections: list[int], context_group: ProcessGroup, backend: str) -> None:
        super().__init__()
        self.weight, self.sections, self.context_group, self.backend = weight, sections, context_group, backend

    def forward(self, qkv: Tensor, segments: Segments) -> Tensor:
        weight, group = self.weight.squeeze(1), self.context_group
        if group.size() > 1:
            weight = torch.cat([rows.chunk(group.size())[group.rank()] for rows in weight.split(self.sections)])
        return causal_convolution(qkv, weight, segments, backend=self.backend)


class _HeadNorm(nn.Module):
    """The RMSNorm of each head's output. All heads share its weight, so tensor ranks sum their gradients of it."""

    tensor_group: ProcessGroup

    def __init__(self, config: LayerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.backend, self.megatron_sums = eps, config.kernels.elementwise, config.sequence_parallel
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = self.megatron_sums  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if not self.megatron_sums:
            weight = tensor_parallel.copy_to_tensor_model_parallel_region(weight, group=self.tensor_group)
        return rms_norm(x, weight, self.eps, backend=self.backend)
