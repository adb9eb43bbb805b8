"""`summarise` and `differentiate` of kernels/softmax.py, a row at a time."""

import numpy as np
import torch
from numba import float32, int16, prange
from numpy import ndarray
from torch import Tensor

from prime_megatron.kernels.numba.compiling import add, exp, inline, kernel, narrow, widen


def summarise(logits: Tensor, scale: float, entropy: bool) -> Tensor:
    summary = torch.empty(3, len(logits))
    _summarise(logits, np.float32(scale), entropy, summary)
    return summary


@inline
def _ordered(bits: int16) -> int16:
    """Its own inverse, which gives integers in the order of the floats."""
    return np.int16(bits ^ (bits >> 15 & 0x7FFF))


@inline
def _largest(x: ndarray) -> float32:
    """Through integers, whose maximum vectorises."""
    top = np.int16(-0x8000)
    for i in range(len(x)):
        top = max(top, _ordered(np.int16(x[i])))
    return widen(np.uint16(_ordered(top)))


@kernel
def _summarise(logits: ndarray, scale: float32, entropy: bool, summary: ndarray) -> None:
    for row in prange(len(logits)):
        peak, mass, moment = _largest(logits[row]), float32(0), float32(0)
        for i in range(logits.shape[1]):
            shifted = (widen(logits[row, i]) - peak) * scale
            weight = exp(shifted)
            mass, moment = add(mass, weight), add(moment, weight * shifted)
        summary[0, row], summary[1, row], summary[2, row] = peak * scale, mass, moment if entropy else float32(0)


def differentiate(logits: Tensor, scale: float, log_total: Tensor, offset: Tensor, slope: Tensor | None) -> None:
    slope = torch.zeros_like(offset) if slope is None else slope
    _differentiate(logits, np.float32(scale), torch.stack([log_total, offset, slope]))


@kernel
def _differentiate(logits: ndarray, scale: float32, by_row: ndarray) -> None:
    for row in prange(len(logits)):
        log_total, offset, slope = by_row[0, row], by_row[1, row], by_row[2, row]
        for i in range(logits.shape[1]):
            log_p = widen(logits[row, i]) * scale - log_total
            logits[row, i] = narrow(exp(log_p) * (offset + slope * log_p))
