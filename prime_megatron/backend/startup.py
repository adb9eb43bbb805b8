"""The choices that are made once, before any model loads."""

import logging
import os
import warnings

import torch

from prime_megatron.backend.gpt import Runtime
from prime_megatron.backend.layer_check import check_layers
from prime_megatron.backend.mesh import Mesh
from prime_megatron.config import Config
from prime_megatron.config.schema import ParallelConfig
from prime_megatron.kernels.choice import choose_kernels
from prime_megatron.kernels.selfcheck import check_kernels
from prime_megatron.world import choose_dtype


def start_runtime(config: Config) -> Runtime:
    """Arrange the ranks, pick the dtype and the kernels, and compare each fused path with its torch twin."""
    mesh = create_mesh(config.parallel)
    dtype = choose_dtype(config.model.dtype, mesh.device)
    kernels = choose_kernels(config.kernels, mesh.device, dtype)
    if kernels.layers == "transformer_engine" and dtype == torch.float32:
        # It asks cuBLAS for TF32, whose rounding is as large as float32's limit on the log-prob gap.
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    runtime = Runtime(mesh, dtype, kernels, config.kernels.share_prompts, config.model.recompute_activations)
    check_kernels(kernels, mesh.device, dtype)
    check_layers(runtime)
    return runtime


def create_mesh(config: ParallelConfig) -> Mesh:
    logging.getLogger("megatron").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # Megatron's calls
    return Mesh.create(config)
