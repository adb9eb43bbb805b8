"""From the description of each layer to Megatron's spec for it, and what a spec cannot say."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules, transformer_block
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn

from prime_megatron.backend.deltanet import GatedDeltaNet
from prime_megatron.backend.experts import complete_expert_layer, expert_mlp
from prime_megatron.backend.layers import GeGLU, LayerConfig, PackedAttention, RMSNorm, SwiGLU
from prime_megatron.backend.mesh import Mesh
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.layer import Attention, DeltaNet, Experts, Layer, Mlp


def block_spec(architecture: Architecture, indices: range, fused: bool) -> TransformerBlockSubmodules:
    """Return the spec of these layers: TransformerEngine's if `fused`, or else our local ones."""
    specs = []
    for layer in (architecture.stack[index] for index in indices):
        submodules = (_fused_layer if fused else _local_layer)(layer, architecture.qk_norm)
        if isinstance(layer.attention, DeltaNet):
            submodules = replace(submodules, input_layernorm=RMSNorm, self_attention=ModuleSpec(GatedDeltaNet))
        if isinstance(layer.mlp, Experts):
            submodules = replace(submodules, mlp=expert_mlp(shared=layer.mlp.shared_size > 0))
        specs.append(ModuleSpec(TransformerLayer, submodules=submodules))
    return TransformerBlockSubmodules(specs, layer_norm=transformer_block.LayerNormImpl if fused else RMSNorm)


def _fused_layer(layer: Layer, qk_norm: bool) -> TransformerLayerSubmodules:
    experts = layer.mlp.count if isinstance(layer.mlp, Experts) else None
    return get_gpt_layer_with_transformer_engine_spec(
        num_experts=experts, moe_grouped_gemm=bool(experts), qk_layernorm=qk_norm
    ).submodules


def _local_layer(layer: Layer, qk_norm: bool) -> TransformerLayerSubmodules:
    attention = SelfAttentionSubmodules(
        linear_qkv=ColumnParallelLinear,
        core_attention=PackedAttention,
        linear_proj=RowParallelLinear,
        q_layernorm=RMSNorm if qk_norm else None,
        k_layernorm=RMSNorm if qk_norm else None,
    )
    activation = GeGLU if isinstance(layer.mlp, Mlp) and layer.mlp.activation == "gelu_tanh" else SwiGLU
    mlp = MLPSubmodules(linear_fc1=ColumnParallelLinear, activation_func=activation, linear_fc2=RowParallelLinear)
    return TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=RMSNorm,
        mlp=ModuleSpec(MLP, submodules=mlp),
        mlp_bda=get_bias_dropout_add,
    )


def complete_layer(built: TransformerLayer, architecture: Architecture, mesh: Mesh) -> None:
    """Add to a layer that Megatron has built those parts of its description for which Megatron has no option."""
    config: LayerConfig = built.config
    layer = architecture.stack[built.layer_number - 1]
    if isinstance(layer.mlp, Experts):
        complete_expert_layer(built, mesh.groups)
    elif config.recompute_granularity == "selective" and config.add_bias_linear:
        built.mlp.linear_fc2.register_forward_hook(_copy_bias)
    if layer.post_norms:
        for module in (built.self_attention, built.mlp):
            module.post_norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
            module.register_forward_hook(_normalise_output)
    rope = layer.attention.rope if isinstance(layer.attention, Attention) else None
    if rope and config.kernels.layers == "transformer_engine":
        if rope.frequencies != architecture.ropes[0].frequencies:  # Megatron's model has one RoPE, which is that one
            frequencies = torch.tensor(rope.frequencies * 2, device=mesh.device)
            built.register_forward_pre_hook(partial(_replace_angles, frequencies), with_kwargs=True)
        if rope.magnitude != 1:
            rotated = 2 * len(rope.frequencies)
            factors = [rope.magnitude**2] * rotated + [1.0] * (architecture.head_size - rotated)
            scale = partial(_scale_queries, torch.tensor(factors, device=mesh.device))
            built.self_attention.core_attention.register_forward_pre_hook(scale)


def _copy_bias(_: nn.Module, __: tuple, output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Keep a recomputed MLP from returning its bias itself. Autograd would make that parameter depend on the MLP."""
    product, bias = output
    return product, bias.clone()


def _normalise_output(module: Any, _: tuple, output: tuple[Tensor, Tensor | None]) -> tuple[Tensor, None]:
    product, bias = output
    return module.post_norm(product if bias is None else product + bias), None


def _replace_angles(frequencies: Tensor, _: nn.Module, given: tuple, named: dict[str, Any]) -> tuple[tuple, dict]:
    positions = torch.arange(len(named["rotary_pos_emb"]), device=frequencies.device)
    return given, named | {"rotary_pos_emb": (positions[:, None] * frequencies)[:, None, None]}


def _scale_queries(factors: Tensor, _: nn.Module, given: tuple) -> tuple:
    """Apply YaRN's magnitude to a partial RoPE. Its square on the queries gives the same scores as it does on both."""
    queries, *rest = given
    return (queries * factors).to(queries.dtype), *rest
