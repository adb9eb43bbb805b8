"""What depends on the real model's size, and can be told without its weights."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from prime_megatron.config import Config, load_config
from prime_megatron.config.unused import unused_key_warnings
from prime_megatron.distributed.world import device_bytes
from prime_megatron.doctor.examination import Finding
from prime_megatron.doctor.tasks import has_experts
from prime_megatron.kernels.choice import choose_kernels
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.files import dtype_name
from prime_megatron.plan import memory_warning
from prime_megatron.plan.shapes import model_config

if TYPE_CHECKING:
    from prime_megatron.backend.gpt import Runtime


def attention(config: Config | None, runtime: "Runtime") -> Finding:
    """Find the attention backend that TransformerEngine takes for the config's model, or else for `pure_7b`'s."""
    from prime_megatron.backend.startup import check_attention
    from prime_megatron.backend.te_attention import UNFUSED

    config = config or load_config("pure_7b")
    shape = Architecture.from_config(model_config(config.model.path))
    runtime = replace(runtime, recompute_activations=config.model.recompute_activations)
    lines = check_attention(runtime, shape, config.max_length, config.actor.max_tokens_per_micro_batch)
    if not lines:
        return Finding("skipped", "TransformerEngine's layers are not in use")
    detail = f"for {config.model.path} at {config.max_length:,} tokens: {lines[0]}"
    return Finding("warning" if UNFUSED in lines[0] else "ok", detail)


def unused_keys(config: Config, device: torch.device) -> Finding:
    from prime_megatron.rollout.engines import choose_engine

    warnings = unused_key_warnings(
        config, choose_engine(config.rollout.engine, device), has_experts=has_experts(config)
    )
    return Finding("warning", " ".join(warnings)) if warnings else Finding("ok", "each key that is set has an effect")


def memory(config: Config, device: torch.device, dtype: torch.dtype) -> Finding:
    from prime_megatron.rollout.engines import choose_engine

    size, engine = device_bytes(device), choose_engine(config.rollout.engine, device)
    on_gpu = device.type == "cuda"
    warning = memory_warning(
        config,
        dist.get_world_size() + config.rollout.ranks,
        size,
        on_gpu=on_gpu,
        dtype=dtype_name(dtype),
        engine=engine,
        kernels=choose_kernels(config.usable_kernels, device, dtype),
    )
    return (
        Finding("warning", " ".join(warning.split()))
        if warning
        else Finding("ok", f"fits {size / 2**30:.0f} GiB a rank")
    )
