"""Adding a LoRA update to bfloat16 weights without losing it.

An update is mostly far smaller than the gap between two bfloat16 values, so rounding to the nearest one gives back the
old weight. Stochastic rounding goes up or down with the odds that keep the mean. Its random numbers depend only on a
tensor's name and an element's place, so every rank, layout, resumed run and export gets the same bits.
"""

import hashlib

import torch
from torch import Tensor

_ELEMENTS_AT_A_TIME = 1 << 22


def row_noise(name: str, rows: int) -> Tensor:
    """Draw 16 random bits, as int32, for each row of the tensor with this name."""
    random_bytes = bytearray(hashlib.shake_128(name.encode()).digest(2 * rows))
    return torch.frombuffer(random_bytes, dtype=torch.uint16).int()


def column_noise(columns: int) -> Tensor:
    """Draw 16 random bits for each column. All tensors share these, since their rows' bits differ."""
    return row_noise("columns", columns)


def round_stochastically(values: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Round a matrix to bfloat16, given the noise of its rows and columns. A bfloat16 value stays as it is.

    An element's noise is its row's plus its column's, modulo 2**16: uniform, and independent between any two elements.
    """
    noise = (rows[:, None] + columns) & 0xFFFF
    bits = noise.add_(values.float().view(torch.int32)).bitwise_and_(-0x10000)
    return bits.view(torch.float32).bfloat16()


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float, rows: Tensor, columns: Tensor) -> Tensor:
    """Compute weight + scale * b @ a in the weight's dtype. `rows` and `columns` are the noise for bfloat16."""
    if weight.dtype != torch.bfloat16:
        return torch.addmm(weight, b, a, alpha=scale)
    # Sums of bfloat16 products need no rounding in float64, so their order, which follows the layout, cannot matter.
    a, result, height = a.double(), torch.empty_like(weight), max(1, _ELEMENTS_AT_A_TIME // weight.shape[1])
    for start in range(0, len(weight), height):
        part = slice(start, start + height)
        update = (b[part].double() @ a).float().mul_(scale)
        result[part] = round_stochastically(update.add_(weight[part]), rows[part], columns)
    return result
