"""Resolves the `kernels` config, once, into what this machine will run."""

import importlib.util
from dataclasses import dataclass
from typing import Any, Literal

import torch

from prime_megatron.errors import UserError
from prime_megatron.settings.kernels import KernelsConfig

# What "auto" tries, fastest first. The last of each runs anywhere.
_PREFERENCES = {
    "layers": ("transformer_engine", "local"),
    "attention": ("cudnn", "flash", "cpu", "torch"),
    "log_probs": ("triton", "cpu", "torch"),
    "step_weights": ("triton", "torch"),
    "elementwise": ("triton", "cpu", "torch"),
    "experts": ("grouped",),
    "delta_rule": ("fla", "torch"),
}


@dataclass(frozen=True)
class Kernels:
    """The backend of each hot path. The defaults are the torch references."""

    layers: Literal["transformer_engine", "local"] = "local"
    attention: str = "torch"
    log_probs: str = "torch"
    step_weights: str = "torch"
    elementwise: str = "torch"
    experts: str = "torch"
    delta_rule: str = "torch"
    gradient_accumulation_fusion: bool = False
    overlap_collectives: bool = False

    def describe(self, with_delta_rule: bool = False) -> str:
        fusion = ", fused gradient accumulation" if self.gradient_accumulation_fusion else ""
        left_out = ["experts"] if with_delta_rule else ["experts", "delta_rule"]
        if self.layers != "local":
            left_out += ["attention", "elementwise"]
        return ", ".join(f"{key} {getattr(self, key)}" for key in _PREFERENCES if key not in left_out) + fusion


def choose_kernels(config: KernelsConfig, device: torch.device, dtype: torch.dtype) -> Kernels:
    chosen: dict[str, Any] = {key: choose_backend(key, getattr(config, key), device, dtype) for key in _PREFERENCES}
    on_gpu = device.type == "cuda"
    fusion = config.gradient_accumulation_fusion and on_gpu and _installed("fused_weight_gradient_mlp_cuda")
    overlap = config.overlap_collectives and on_gpu
    return Kernels(**chosen, gradient_accumulation_fusion=fusion, overlap_collectives=overlap)


def choose_backend(key: str, asked: str, device: torch.device, dtype: torch.dtype) -> str:
    if asked == "auto" and key == "layers" and dtype == torch.float32:
        return "local"  # TransformerEngine's float32 attention pads the pack, and holds every score
    if asked == "auto":
        return next(name for name in _PREFERENCES[key] if _unmet_need(name, device, dtype) is None)
    if need := _unmet_need(asked, device, dtype):
        raise UserError(f"kernels.{key}={asked} needs {need}. Set kernels.{key}=auto to use what is here.")
    return asked


def _unmet_need(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if backend in ("torch", "local", "grouped"):
        return None
    if backend == "cpu":
        return None if device.type == "cpu" else "a run on the CPU"
    if device.type != "cuda":
        return "a CUDA device"
    if backend == "triton":
        return None if _installed("triton") else "the triton package"
    if backend == "transformer_engine":
        return None if _installed("transformer_engine") else "TransformerEngine"
    if backend == "fla" and not _installed("fla"):
        return "flash-linear-attention (the `fla` extra)"
    if dtype == torch.float32:
        return "model.dtype=bfloat16"
    capability, name = ((9, 0), "a Hopper") if backend == "cudnn" else ((8, 0), "an Ampere")
    return None if torch.cuda.get_device_capability(device) >= capability else f"{name} GPU or a newer one"


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
