"""Copies a matrix's rows or columns into the panels that tiles.py multiplies by."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite.ir import VectorType
from numba import types
from numba.extending import intrinsic
from numpy import ndarray

from prime_megatron.kernels.avx512.tiles import COLUMNS
from prime_megatron.kernels.numba.compiling import inline
from prime_megatron.kernels.numba.vectors import CACHE_LINE, INT, Code, address

_LINE = CACHE_LINE // 4  # in pairs


@inline
def panel_count(columns: int) -> int:
    return -(-columns // COLUMNS)


@inline
def new_panels(count: int, depth: int) -> ndarray:
    """Aligned to a cache line. What is not filled in reaches only results that are never stored."""
    memory = np.empty(count * depth * COLUMNS + _LINE, np.uint32)
    start = -address(memory) // 4 % _LINE
    return memory[start : start + count * depth * COLUMNS].reshape(count, depth, COLUMNS)


@intrinsic
def _transpose(_: Any, source: Any, stride: Any, target: Any) -> tuple[Any, Callable[..., Any]]:
    """A square of pairs that is a cache line wide, into a panel. Each round zips one half's lines with the other's."""
    kind, half = VectorType(INT, _LINE), _LINE // 2
    zips = [kind([first + i // 2 + i % 2 * _LINE for i in range(_LINE)]) for first in (0, half)]

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        code = Code(builder)
        lines = [code.load(code.at(values[0], row, values[1]), kind) for row in range(_LINE)]
        for _ in range(half.bit_length()):
            lines = [builder.shuffle_vector(lines[i], lines[half + i], order) for i in range(half) for order in zips]
        for row, line in enumerate(lines):
            code.store(line, code.at(values[2], row, 4 * COLUMNS))

    return types.none(source, stride, target), emit


@inline
def pack_rows(pairs: ndarray, first: int, panel: ndarray) -> None:
    """Rows of `pairs` [rows, depth] from `first` on become the panel's columns."""
    rows, depth = pairs[first : first + COLUMNS], pairs.shape[1]
    whole_rows, whole_depth = len(rows) // _LINE * _LINE, depth // _LINE * _LINE
    for row in range(0, whole_rows, _LINE):
        for i in range(0, whole_depth, _LINE):
            _transpose(address(rows[row, i:]), rows.strides[0], address(panel[i, row:]))
    for row in range(len(rows)):
        for i in range(whole_depth if row < whole_rows else 0, depth):
            panel[i, row] = rows[row, i]


@inline
def _pair_up(even: ndarray, odd: ndarray, keep: int, out: ndarray, count: int) -> None:
    for i in range(count):
        out[i] = even[i] | (odd[i] & keep) << 16


@inline
def pack_columns(matrix: ndarray, first: int, panel: ndarray) -> None:
    """Columns of `matrix` from `first` on become the panel's. An odd last row is paired with zeros."""
    rows, columns = matrix.shape
    for i in range((rows + 1) // 2):
        even, odd = matrix[2 * i, first:], matrix[min(2 * i + 1, rows - 1), first:]
        keep = 0xFFFF if 2 * i + 1 < rows else 0
        if columns - first >= COLUMNS:  # a constant length, which is unrolled
            _pair_up(even, odd, keep, panel[i], COLUMNS)
        else:
            _pair_up(even, odd, keep, panel[i], columns - first)


@inline
def column_panels(matrix: ndarray) -> ndarray:
    panels = new_panels(panel_count(matrix.shape[1]), (len(matrix) + 1) // 2)
    for number in range(len(panels)):
        pack_columns(matrix, number * COLUMNS, panels[number])
    return panels
