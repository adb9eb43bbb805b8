"""The parts of a layer that are not matmuls: RoPE, SwiGLU, GeGLU and RMSNorm.

A fused backend is a module of plain forward and backward functions. Only their inputs are saved in between.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, backend: str) -> Tensor:
    """RoPE that pairs the two halves of a head. x [T, heads, D]; cos and sin fp32 [T, D/2].

    With fewer angles, only the first part of each head is rotated, and its two halves are paired.
    """
    if (width := 2 * cos.shape[1]) < x.shape[-1]:
        rotated, rest = x.split([width, x.shape[-1] - width], -1)
        return torch.cat([rotate(rotated, cos, sin, backend=backend), rest], -1)
    if backend != "torch":
        return _Rotate.apply(x, cos, sin, _fused(backend))
    first, second = x.float().chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def swiglu(x: Tensor, *, backend: str) -> Tensor:
    """[..., 2F] (gate, then up) -> [..., F]."""
    if backend != "torch":
        return _Glu.apply(x, False, _fused(backend))
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def geglu(x: Tensor, *, backend: str) -> Tensor:
    """Like `swiglu`, with the tanh approximation of GELU on the gate."""
    if backend != "torch":
        return _Glu.apply(x, True, _fused(backend))
    gate, up = x.chunk(2, -1)
    return F.gelu(gate, approximate="tanh") * up


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, backend: str, zero_centered: bool = False) -> Tensor:
    """Normalise the last dimension, with statistics in fp32. A zero-centered weight scales by 1 + w."""
    if zero_centered:
        gain = weight.float() + 1  # in 16 bits, the sum would round most of a small weight away
        if backend == "torch":
            return F.rms_norm(x.float(), gain.shape, gain, eps).to(x.dtype)
        return _RmsNorm.apply(x, gain, eps, _fused(backend))
    if backend == "cpu":  # on a GPU, torch's own is fused already, if the weight has the input's dtype
        return _RmsNorm.apply(x, weight, eps, _fused(backend))
    return F.rms_norm(x, weight.shape, weight, eps)


@cache
def _fused(backend: str) -> ModuleType:
    return import_module(f"{__package__}.{backend}.elementwise")


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, fused: ModuleType) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.fused = fused
        return fused.rotate(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.fused.rotate(grad, *ctx.saved_tensors, -1.0), None, None, None


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gelu: bool, fused: ModuleType) -> Tensor:
        ctx.save_for_backward(x)
        ctx.gelu, ctx.fused = gelu, fused
        return fused.glu(x, gelu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.fused.glu_backward(*ctx.saved_tensors, ctx.gelu, grad), None, None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, fused: ModuleType) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.fused = eps, fused
        return fused.rms_norm(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.fused.rms_norm_backward(*ctx.saved_tensors, ctx.eps, grad), None, None
