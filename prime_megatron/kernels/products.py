"""Products with a weight. The `avx512` backend adds its gradient straight to the float32 buffer, if it has one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def times_transposed(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    if backend == "torch":
        return x @ weight.T
    from prime_megatron.kernels.avx512 import products

    return products.product(x, weight, transposed=True)


def times(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    if backend == "torch":
        return x @ weight
    from prime_megatron.kernels.avx512 import products

    return products.product(x, weight, transposed=False)


def gradient_buffer(weight: Tensor) -> Tensor | None:
    """Megatron's DDP gives one to each weight that it trains."""
    return getattr(weight, "main_grad", None)


def add_weight_gradient(buffer: Tensor, grad: Tensor, x: Tensor) -> None:
    from prime_megatron.kernels.avx512 import products

    products.add_weight_gradient(buffer, grad, x)


def linear(x: Tensor, weight: Tensor, *, backend: str) -> Tensor:
    """[..., inputs] -> [..., outputs]"""
    if backend == "torch":
        return F.linear(x, weight)
    return _Linear.apply(x.flatten(0, -2), weight, backend).unflatten(0, x.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.backend, ctx.buffer = backend, gradient_buffer(weight)
        return times_transposed(x, weight, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad_weight = ctx.saved_tensors, None
        if ctx.buffer is not None:
            add_weight_gradient(ctx.buffer, grad, x)
        elif weight.requires_grad:
            grad_weight = grad.T @ x
        return times(grad, weight, ctx.backend), grad_weight, None
