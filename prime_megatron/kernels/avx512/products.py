"""A linear layer's three products. A weight is packed one panel at a time, while the next panel's part is fetched."""

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from numpy import ndarray
from torch import Tensor

from prime_megatron.kernels.avx512.panels import new_panels, pack_columns, pack_rows, panel_count
from prime_megatron.kernels.avx512.tiles import COLUMNS, multiply
from prime_megatron.kernels.numba.compiling import kernel, lent_array
from prime_megatron.kernels.numba.vectors import CACHE_LINE, address

_BLOCK_ROWS = 2048  # the most that pass by one panel: enough to pay for packing it, and few enough to stay in cache
_PACKED_ROWS = 32  # in one job of packing columns


def _paired(x: Tensor) -> Tensor:
    assert x.dtype == torch.bfloat16
    return F.pad(x, (0, 1)) if x.shape[1] % 2 else x.contiguous()


def product(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    """x @ weight, or x @ weight.T"""
    out = x.new_empty(len(x), weight.shape[0 if transposed else 1])
    _product(_paired(x), lent_array(_paired(weight) if transposed else weight.contiguous()), transposed, out)
    return out


@kernel
def _product(x: ndarray, weight: ndarray, transposed: bool, out: ndarray) -> None:
    left, count = x.view(np.uint32), panel_count(out.shape[1])
    blocks = -(-len(x) // _BLOCK_ROWS)
    for job in prange(blocks * count):
        block, first = np.intp(job) // count, np.intp(job) % count * COLUMNS
        start, stop = block * len(x) // blocks, (block + 1) * len(x) // blocks
        panel, target = new_panels(1, left.shape[1])[0], out[start:stop, first : first + COLUMNS]
        if transposed:
            pack_rows(weight.view(np.uint32), first, panel)
            ahead, stride = address(weight[first + COLUMNS :]), CACHE_LINE
        else:
            pack_columns(weight, first, panel)
            ahead, stride = address(weight[:, first + COLUMNS :]), weight.strides[0]
        multiply(left[start:stop], panel, target, None, ahead, stride)


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """total += grad.T @ x, in float32."""
    panels = torch.empty(-(-x.shape[1] // COLUMNS), (len(x) + 1) // 2, COLUMNS, dtype=torch.uint32)
    _add_weight_gradient(lent_array(total), grad.contiguous(), x.contiguous(), panels)


@kernel
def _add_weight_gradient(total: ndarray, grad: ndarray, x: ndarray, panels: ndarray) -> None:
    for job in prange(-(-len(x) // _PACKED_ROWS)):
        row = np.intp(job) * _PACKED_ROWS
        for number in range(len(panels)):
            pack_columns(x[row : row + _PACKED_ROWS], number * COLUMNS, panels[number, row // 2 :])
    for job in prange(panel_count(len(total))):
        first, left = np.intp(job) * COLUMNS, new_panels(1, panels.shape[1])[0]
        pack_columns(grad, first, left)
        for number in range(len(panels)):
            target = total[first : first + COLUMNS, number * COLUMNS : (number + 1) * COLUMNS]
            if number + 1 < len(panels):
                ahead, stride = address(panels[number + 1]), CACHE_LINE
            else:
                ahead, stride = address(grad[:, first + COLUMNS :]), grad.strides[0]
            multiply(left.T[: len(target)], panels[number], target, True, ahead, stride)


class PackedWeight:
    """For many products with a weight that does not change."""

    def __init__(self, weight: Tensor) -> None:
        self._outputs, weight = len(weight), _paired(weight)
        shape = -(-len(weight) // COLUMNS), weight.shape[1] // 2, COLUMNS
        self._panels = torch.empty(shape, dtype=torch.uint32).numpy()  # torch aligns it to a cache line
        _pack_rows(weight, self._panels)

    def __call__(self, x: Tensor) -> Tensor:
        """x @ weight.T"""
        out = x.new_empty(x.shape[0], self._outputs)
        _packed_product(_paired(x), self._panels, out)
        return out


@kernel
def _pack_rows(weight: ndarray, panels: ndarray) -> None:
    pairs = weight.view(np.uint32)
    for number in prange(len(panels)):
        pack_rows(pairs, np.intp(number) * COLUMNS, panels[number])


@kernel
def _packed_product(x: ndarray, panels: ndarray, out: ndarray) -> None:
    left = x.view(np.uint32)
    for job in prange(len(panels)):
        number = np.intp(job)
        target = out[:, number * COLUMNS : (number + 1) * COLUMNS]
        multiply(left, panels[number], target, None, address(panels[number + 1 :]), CACHE_LINE)
