"""The two rollout engines, and the choice between them."""

import importlib.util
from pathlib import Path

import torch
import torch.distributed as dist

from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.rollout.engines.embedded import EmbeddedEngine
from prime_megatron.rollout.engines.interface import Engine
from prime_megatron.settings.rollout import RolloutConfig


def choose_engine(name: str, device: torch.device) -> str:
    """Resolve `rollout.engine` to `vllm` or `embedded`."""
    installed = importlib.util.find_spec("vllm") is not None
    if name == "vllm" and not installed:
        raise UserError("rollout.engine is vllm, but vLLM is not installed; install the `vllm` extra, or use embedded")
    if name == "auto":
        return "vllm" if installed and device.type == "cuda" else "embedded"
    return name


def start_engine(
    config: RolloutConfig,
    folder: Path,
    architecture: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    max_length: int,
    seed: int,
) -> Engine:
    """Start this rank's part of an engine, which is asleep and has no weights yet."""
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
    )
