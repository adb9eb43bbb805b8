# mypy: allow-untyped-defs
"""`summarise` and `differentiate` of kernels/softmax.py, each in one pass over contiguous logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit(do_not_specialize=["rows"])
def summarise_kernel(logits, out, rows, width, scale, ENTROPY: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * width
    peak, mass, moment = -1e30, 0.0, 0.0
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        scaled = tl.load(logits + columns, mask=columns < width, other=0.0).to(tl.float32) * scale
        scaled = tl.where(columns < width, scaled, -1e30)
        higher = tl.maximum(peak, tl.max(scaled))
        share, terms = tl.exp(peak - higher), tl.exp(scaled - higher)
        if ENTROPY:
            moment = (moment + mass * (peak - higher)) * share + tl.sum(terms * (scaled - higher))
        mass = mass * share + tl.sum(terms)
        peak = higher
    tl.store(out + row, peak)
    tl.store(out + rows + row, mass)
    tl.store(out + 2 * rows + row, moment)


@triton.jit
def differentiate_kernel(logits, log_total, offset, slope, width, scale, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits += row.to(tl.int64) * width + columns
    log_p = tl.load(logits, mask=columns < width, other=-1e30).to(tl.float32) * scale - tl.load(log_total + row)
    factor = tl.load(offset + row)
    if slope is not None:
        factor += tl.load(slope + row) * log_p
    tl.store(logits, tl.exp(log_p) * factor, mask=columns < width)


def summarise(logits: Tensor, scale: float, entropy: bool) -> Tensor:
    rows, width = logits.shape
    out = logits.new_empty(3, rows, dtype=torch.float32)
    summarise_kernel[(rows,)](logits, out, rows, width, scale, entropy, _BLOCK)
    return out


def differentiate(logits: Tensor, scale: float, log_total: Tensor, offset: Tensor, slope: Tensor | None) -> None:
    rows, width = logits.shape
    differentiate_kernel[rows, triton.cdiv(width, _BLOCK)](logits, log_total, offset, slope, width, scale, _BLOCK)
