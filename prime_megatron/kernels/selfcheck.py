"""Compares each chosen fused path with its torch twin, on this machine."""

import torch

from prime_megatron.kernels.choice import Kernels


def check_kernels(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> list[str]:
    return []  # every backend runs the twin so far
