"""RoPE, SwiGLU and RMSNorm, each in one trip through memory."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numba import float32, prange
from numpy import ndarray
from torch import Tensor

from prime_megatron.kernels.numba.compiling import (
    add,
    as_array,
    exp,
    inline,
    inverse_rms,
    kernel,
    lent_array,
    narrow,
    widen,
)

_ROWS_PER_SUM = 64  # of a norm's weight gradient: a fixed number, so that the threads do not change the result


def _rows(x: Tensor) -> ndarray:
    assert x.dtype == torch.bfloat16
    return np.ascontiguousarray(as_array(x)).reshape(-1, x.shape[-1])


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    out = x.new_empty(x.shape)
    _rotation(cos.shape[1])(_rows(x).reshape(x.shape), cos, sin, np.float32(sign), out)
    return out


@cache
def _rotation(half: int) -> Callable[..., None]:
    """A loop as short as half a head is vectorised only if its length is a constant."""

    @kernel
    def turn(x: ndarray, cos: ndarray, sin: ndarray, sign: float32, out: ndarray) -> None:
        for token in prange(len(x)):
            for head in range(x.shape[1]):
                for i in range(half):
                    first, second = widen(x[token, head, i]), widen(x[token, head, half + i])
                    c, s = cos[token, i], sign * sin[token, i]
                    out[token, head, i] = narrow(first * c - second * s)
                    out[token, head, half + i] = narrow(second * c + first * s)

    return turn


@inline
def _sigmoid(x: float32) -> float32:
    return float32(1) / (float32(1) + exp(-x))


def swiglu(x: Tensor) -> Tensor:
    out = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    _swiglu(_rows(x), _rows(out))
    return out


@kernel
def _swiglu(x: ndarray, out: ndarray) -> None:
    width = out.shape[1]
    for row in prange(len(x)):
        gates, ups = x[row, :width], x[row, width:]
        for i in range(width):
            gate = widen(gates[i])
            out[row, i] = narrow(gate * _sigmoid(gate) * widen(ups[i]))


def swiglu_backward(x: Tensor, grad: Tensor) -> Tensor:
    grad_x = x.new_empty(x.shape)
    _swiglu_backward(_rows(x), _rows(grad), _rows(grad_x))
    return grad_x


@kernel
def _swiglu_backward(x: ndarray, grad: ndarray, grad_x: ndarray) -> None:
    width = grad.shape[1]
    for row in prange(len(x)):
        gates, ups, grad_gates, grad_ups = x[row, :width], x[row, width:], grad_x[row, :width], grad_x[row, width:]
        for i in range(width):
            gate, upstream = widen(gates[i]), widen(grad[row, i])
            sigmoid = _sigmoid(gate)
            slope = sigmoid * (float32(1) + gate * (float32(1) - sigmoid))
            grad_gates[i], grad_ups[i] = narrow(upstream * widen(ups[i]) * slope), narrow(upstream * gate * sigmoid)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(*x.shape)
    _rms_norm(_rows(x), weight.float(), np.float32(eps), _rows(out))
    return out


@kernel
def _rms_norm(x: ndarray, weight: ndarray, eps: float32, out: ndarray) -> None:
    for row in prange(len(x)):
        inverse = inverse_rms(x[row], eps)
        for i in range(len(weight)):
            out[row, i] = narrow(widen(x[row, i]) * inverse * weight[i])


def rms_norm_backward(x: Tensor, weight: Tensor, eps: float, grad: Tensor) -> tuple[Tensor, Tensor]:
    rows, grad_x = _rows(x), x.new_empty(x.shape)
    sums = torch.zeros(-(-len(rows) // _ROWS_PER_SUM), len(weight))
    _rms_norm_backward(rows, weight.float(), np.float32(eps), _rows(grad), _rows(grad_x), sums)
    return grad_x, sums.sum(0).to(weight.dtype)


@kernel
def _rms_norm_backward(
    x: ndarray, weight: ndarray, eps: float32, grad: ndarray, grad_x: ndarray, sums: ndarray
) -> None:
    width = len(weight)
    for part in prange(len(sums)):
        for row in range(part * _ROWS_PER_SUM, min((part + 1) * _ROWS_PER_SUM, len(x))):
            inverse, along = inverse_rms(x[row], eps), float32(0)
            for i in range(width):
                product = widen(x[row, i]) * inverse * widen(grad[row, i])
                sums[part, i] += product
                along = add(along, product * weight[i])
            along *= inverse / float32(width)
            for i in range(width):
                grad_x[row, i] = narrow((widen(grad[row, i]) * weight[i] - widen(x[row, i]) * along) * inverse)


def accumulate(total: Tensor, addend: Tensor) -> None:
    """Adds to a float32 buffer. Torch would first make a float32 copy of `addend`."""
    _accumulate(lent_array(total.view(-1)), addend.contiguous().view(-1))


@kernel
def _accumulate(total: ndarray, addend: ndarray) -> None:
    for i in prange(len(total)):
        total[i] += widen(addend[i])
