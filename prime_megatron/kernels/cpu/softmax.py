"""`summarise` and `differentiate` of kernels/softmax.py, a few rows at a time and in place.

They work in base 2, because torch's exp2 is over three times faster than its exp on AMD processors.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

_STRIP_ENTRIES_PER_THREAD = 1 << 18  # fp32 temporaries of 1 MiB stay in cache
_LN2 = math.log(2)
_FLOOR = -100.0  # powers of 2 much lower than this are denormal, and slow


def _strips(logits: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows, their logits in fp32, and scratch space of the same shape."""
    height = max(_STRIP_ENTRIES_PER_THREAD * torch.get_num_threads() // logits.shape[1], 1)
    space = logits.new_empty(2, min(height, len(logits)), logits.shape[1], dtype=torch.float32)
    for start in range(0, len(logits), height):
        rows = slice(start, start + height)
        strip, scratch = space[:, : len(logits) - start]
        yield rows, strip.copy_(logits[rows]), scratch


def summarise(logits: Tensor, scale: float, entropy: bool) -> Tensor:
    summary = logits.new_zeros(3, len(logits), 1, dtype=torch.float32)
    peak, mass, moment = summary
    for rows, strip, scratch in _strips(logits):
        torch.amax(strip, 1, keepdim=True, out=peak[rows])
        torch.add(peak[rows] * (-scale / _LN2), strip, alpha=scale / _LN2, out=strip).clamp_(min=_FLOOR)
        torch.sum(torch.exp2(strip, out=scratch), 1, keepdim=True, out=mass[rows])
        if entropy:
            torch.sum(scratch.mul_(strip), 1, keepdim=True, out=moment[rows])
    peak *= scale
    moment *= _LN2
    return summary[..., 0]


def differentiate(logits: Tensor, scale: float, log_total: Tensor, offset: Tensor, slope: Tensor | None) -> None:
    shift, offset = log_total[:, None] / -_LN2, offset[:, None]
    for rows, strip, scratch in _strips(logits):
        torch.add(shift[rows], strip, alpha=scale / _LN2, out=strip).clamp_(min=_FLOOR)
        factor = offset[rows]
        if slope is not None:
            factor = torch.mul(strip, slope[rows, None] * _LN2, out=scratch).add_(factor)
        logits[rows] = strip.exp2_().mul_(factor)
