"""Copies from the host to the device that the host does not wait for."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy of `tensor` behind the device's current work, and return at once.

    A plain `tensor.to(device)` first waits for that work to end, so the GPU idles while the host prepares the next.
    """
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)
