"""Builds this rank's part of a model as a Megatron `GPTModel`, with its weights still unset."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn

from prime_megatron.backend import cpu_compat
from prime_megatron.backend.block import block_spec, complete_layer
from prime_megatron.backend.layers import LayerConfig
from prime_megatron.backend.mesh import Mesh
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.kernels.choice import Kernels
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.layer import Attention, DeltaNet, Experts
from prime_megatron.models.tensors import Head
from prime_megatron.settings.model import Recomputation


@dataclass(frozen=True)
class Runtime:
    """Where and how every model of a run computes."""

    mesh: Mesh
    dtype: torch.dtype
    kernels: Kernels
    share_prompts: bool = True
    recompute_activations: Recomputation = False
    max_skipped_updates: int = 3
    heartbeat: Heartbeat = field(default_factory=Heartbeat)


class Trunk(GPTModel):
    """Stops at the final norm. The head runs later, on the positions that matter, a chunk at a time."""

    def _postprocess(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return hidden_states

    @property
    def vocabulary_weight(self) -> Tensor:
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight


def build_trunk(architecture: Architecture, head: Head, runtime: Runtime, trainable: bool) -> Trunk:
    mesh, ropes = runtime.mesh, architecture.ropes
    stages = architecture.layers_per_stage(mesh.groups.pp.size())
    fused = runtime.kernels.layers == "transformer_engine"
    if fused:
        assert mesh.groups.cp.size() == 1, "TransformerEngine's layers would need each sequence cut in their own way"
    spec = block_spec(architecture, architecture.stage_layers(len(stages))[mesh.groups.pp.rank()], fused)
    mesh.make_current()
    with cpu_compat.constructing(), warnings.catch_warnings(action="ignore"):
        trunk = Trunk(
            _layer_config(architecture, stages, runtime, trainable),
            spec,
            vocab_size=architecture.padded_vocab_size(mesh.groups.tp.size()),
            max_sequence_length=architecture.max_positions,
            pre_process=mesh.is_first_stage,
            post_process=mesh.is_last_stage,
            share_embeddings_and_output_weights=architecture.tied_embeddings and head == "language",
            position_embedding_type="rope" if fused and ropes else "none",
            pg_collection=mesh.groups,
        )
    for layer in trunk.decoder.layers:
        complete_layer(layer, architecture, mesh)
    if fused and ropes:
        trunk.rotary_pos_emb.inv_freq = torch.tensor(ropes[0].frequencies, device=mesh.device)
    if mesh.is_first_stage and architecture.embedding_scale != 1:
        scale = torch.tensor(architecture.embedding_scale, dtype=runtime.dtype).item()  # rounded, as in transformers
        trunk.embedding.word_embeddings.register_forward_hook(lambda _, __, embeddings: embeddings * scale)
    if mesh.is_last_stage and head != "language":
        width = architecture.hidden_size
        score = nn.Linear(width, 2)
        score_layers = score if head == "classifier" else nn.Sequential(nn.Linear(width, width), nn.ReLU(), score)
        trunk.output_layer = score_layers.to(runtime.dtype)
    return trunk.to(mesh.device).requires_grad_(trainable)


def _layer_config(architecture: Architecture, stages: list[int], runtime: Runtime, trainable: bool) -> LayerConfig:
    mesh, fused = runtime.mesh, runtime.kernels.layers == "transformer_engine"
    layout = [["decoder"] * layers for layers in stages]
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    return LayerConfig(
        kernels=runtime.kernels,
        stack=architecture.stack,
        num_layers=architecture.layers,
        hidden_size=architecture.hidden_size,
        ffn_hidden_size=architecture.mlp_size,
        num_attention_heads=architecture.heads,
        num_query_groups=architecture.kv_heads,
        kv_channels=architecture.head_size,
        no_rope_freq=[isinstance(each.attention, Attention) and not each.attention.rope for each in architecture.stack],
        normalization="RMSNorm",
        layernorm_epsilon=architecture.norm_eps,
        layernorm_zero_centered_gamma=architecture.zero_centered_norms,
        qk_layernorm=architecture.qk_norm,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_qkv_bias=architecture.qkv_bias,
        # One switch for all the other biases. Those that the model lacks stay frozen at 0.
        add_bias_linear=architecture.attention_output_bias or architecture.mlp_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=runtime.dtype,
        pipeline_dtype=runtime.dtype,
        bf16=runtime.dtype == torch.bfloat16,
        perform_initialization=False,
        use_cpu_initialization=mesh.device.type == "cpu",
        tensor_model_parallel_size=mesh.groups.tp.size(),
        context_parallel_size=mesh.groups.cp.size(),
        sequence_parallel=mesh.sequence_parallel,
        pipeline_model_parallel_size=len(stages),
        pipeline_model_parallel_layout=layout if len(stages) > 1 else None,
        variable_seq_lengths=True,
        batch_p2p_sync=False,  # it would stop the host after every exchange, for the sake of old versions of torch
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, even without experts
        # Gradients are summed, not averaged: the losses bring their own global weights.
        calculate_per_token_loss=True,
        finalize_model_grads_func=lambda models, _, **options: finalize_model_grads(models, None, **options),
        use_te_activation_func=not fused,  # despite its name, this takes the activation from the layer spec
        bias_activation_fusion=fused,
        apply_rope_fusion=fused,
        gradient_accumulation_fusion=trainable and runtime.kernels.gradient_accumulation_fusion,
        **(_expert_options(architecture.mixture, mesh) if architecture.mixture else {}),
        **(_delta_net_options(architecture.delta_net) if architecture.delta_net else {}),
        **_recomputation(runtime.recompute_activations, architecture),
    )


def _expert_options(experts: Experts, mesh: Mesh) -> dict[str, Any]:
    return {
        "num_moe_experts": experts.count,
        "moe_ffn_hidden_size": experts.size,
        "moe_router_topk": experts.per_token,
        "renormalise_experts": experts.renormalise,
        "moe_router_pre_softmax": True,  # for Megatron's own router; its check refuses false with one expert a token
        "moe_router_load_balancing_type": "none",
        "moe_shared_expert_intermediate_size": experts.shared_size or None,
        "moe_shared_expert_gate": experts.shared_size > 0,
        "expert_model_parallel_size": mesh.groups.ep.size(),
        "expert_tensor_parallel_size": mesh.groups.expt_tp.size(),
    }


def _delta_net_options(net: DeltaNet) -> dict[str, Any]:
    return {
        "linear_num_key_heads": net.key_heads,
        "linear_num_value_heads": net.value_heads,
        "linear_key_head_dim": net.key_size,
        "linear_value_head_dim": net.value_size,
        "linear_conv_kernel_dim": net.conv_size,
    }


def _recomputation(setting: Recomputation, architecture: Architecture) -> dict[str, Any]:
    """Megatron's options for `model.recompute_activations`."""
    if setting == "selective":
        return {"recompute_granularity": "selective", "recompute_modules": ["moe" if architecture.experts else "mlp"]}
    if setting:
        return {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return {}
