"""Where CUDA would keep each tensor. The label is on the storage, so that views share it."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

GPU, HOST = "cuda", "cpu"
# An operator without tensor inputs cannot tell where its result belongs: autograd makes its zeros that way.
UNDECIDED = "undecided"


class DeviceError(RuntimeError):
    """The code did something that CUDA or NCCL would refuse, or that would be a race on a GPU."""


def location(tensor):
    return getattr(tensor.untyped_storage(), "location", HOST)


def label(tensor, where):
    tensor.untyped_storage().location = where
    return tensor


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


def pin(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def device_type(device):
    """A bare number names a GPU."""
    return GPU if isinstance(device, int) else torch.device(device).type


def tensors_of(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_of(item)]
    return []


@contextmanager
def unchecked():
    """Switch the pretend device off, for the work that a real one does inside a kernel."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def require_on_gpu(kernel, *values):
    for tensor in tensors_of(values):
        if location(tensor) == HOST:
            raise DeviceError(f"{kernel} was given a CPU tensor of shape {list(tensor.shape)}")
