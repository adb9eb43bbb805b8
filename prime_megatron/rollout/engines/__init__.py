"""The two rollout engines, and the choice between them."""

import importlib.util
from pathlib import Path

import torch
import torch.distributed as dist

from prime_megatron.errors import UserError
from prime_megatron.kernels.choice import choose_backend
from prime_megatron.models.architecture import Architecture
from prime_megatron.rollout.engines.embedded import EmbeddedEngine
from prime_megatron.rollout.engines.interface import Engine
from prime_megatron.settings.kernels import KernelsConfig
from prime_megatron.settings.rollout import RolloutConfig


def choose_engine(name: str, device: torch.device) -> str:
    installed = importlib.util.find_spec("vllm") is not None
    if name == "vllm" and not installed:
        raise UserError("rollout.engine is vllm, but vLLM is not installed; install the `vllm` extra, or use embedded")
    if name == "auto":
        return "vllm" if installed and device.type == "cuda" else "embedded"
    return name


def start_engine(
    config: RolloutConfig,
    kernels: KernelsConfig,
    folder: Path,
    architecture: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    max_length: int,
    seed: int,
) -> Engine:
    """Asleep, and without weights."""
    if choose_engine(config.engine, device) == "vllm":
        from prime_megatron.rollout.engines.vllm.engine import VllmEngine

        return VllmEngine(folder, architecture, config, dtype=dtype, max_length=max_length, seed=seed)
    replica, replicas = dist.get_rank(), dist.get_world_size()
    return EmbeddedEngine(
        architecture,
        dtype=dtype,
        device=device,
        max_sequences=config.max_sequences,
        replica=replica,
        replicas=replicas,
        records_experts=config.router_replay,
        backend=choose_backend("decoding", kernels.decoding, device, dtype),
        products=choose_backend("products", kernels.products, device, dtype),
    )
