"""The choices that are made once, before any model loads."""

import logging
import os
import warnings
from dataclasses import replace

import torch

from prime_megatron.backend import te_attention
from prime_megatron.backend.gpt import Runtime
from prime_megatron.backend.layer_check import check_layers, check_spec
from prime_megatron.backend.mesh import Mesh
from prime_megatron.distributed.world import choose_dtype, device_bytes, require_agreement
from prime_megatron.kernels.choice import choose_kernels
from prime_megatron.kernels.selfcheck import check_kernels
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.files import dtype_name
from prime_megatron.settings.kernels import KernelsConfig
from prime_megatron.settings.model import ModelConfig
from prime_megatron.settings.parallel import ParallelConfig


def start_runtime(parallel: ParallelConfig, model: ModelConfig, config: KernelsConfig) -> Runtime:
    """Arrange the ranks, pick the dtype and the kernels, and compare each fused path with its torch reference."""
    mesh = create_mesh(parallel)
    dtype = choose_dtype(model.dtype, mesh.device)
    kernels = choose_kernels(config, mesh.device, dtype)
    require_agreement("dtype and layers", f"{dtype_name(dtype)} with {kernels.layers} layers")
    if kernels.layers == "transformer_engine" and dtype == torch.float32:
        # It asks cuBLAS for TF32, whose rounding is as large as float32's limit on the log-prob gap.
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    runtime = Runtime(mesh, dtype, kernels, config.share_prompts, model.recompute_activations)
    dense = replace(kernels, experts="torch", delta_rule="torch")  # a model that needs these checks them as it loads
    check_kernels(dense, mesh.device, dtype)
    check_layers(replace(runtime, kernels=dense))
    return runtime


def check_attention(runtime: Runtime, shape: Architecture, length: int, budget: int, refuse: bool = True) -> list[str]:
    """A line on the attention that TransformerEngine takes, if its layers are in use, for sequences up to `length`."""
    if runtime.kernels.layers != "transformer_engine":
        return []
    if unlike_llama := [shape.family] * (len(set(shape.stack)) > 1) + ["mistral"] * any(shape.windows):
        check_spec(runtime, unlike_llama)
    tensor, pipeline = runtime.mesh.groups.tp.size(), runtime.mesh.groups.pp.size()
    backend = te_attention.attention_backend(shape, tensor, runtime.dtype, length, budget)
    layers = 1 if runtime.recompute_activations is True else shape.layers_per_stage(pipeline)[0]
    needed = te_attention.unfused_bytes(shape, tensor, layers, runtime.dtype, length)
    room = device_bytes(runtime.mesh.device) if refuse else needed
    return [te_attention.describe_attention(backend, needed, room, length)]


def create_mesh(config: ParallelConfig) -> Mesh:
    logging.getLogger("megatron").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # Megatron's calls
    # Where a bucket ends inside a layer, that layer may ask for two buckets in the other order. Nothing is lost.
    warnings.filterwarnings("ignore", "The next bucket's parameter all-gather")
    return Mesh.create(config)
