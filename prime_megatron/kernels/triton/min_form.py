# mypy: allow-untyped-defs
"""From a PRM's logits to min-form weighted step scores, in one kernel and in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _load_scores(logits, is_step, columns, length):
    """softmax[1] - softmax[0] at step ends, and where those are. Elsewhere 2, which is above any score."""
    step = tl.load(is_step + columns, mask=columns < length, other=0) != 0
    wrong = tl.load(logits + 2 * columns, mask=step, other=0.0).to(tl.float32)
    right = tl.load(logits + 2 * columns + 1, mask=step, other=0.0).to(tl.float32)
    odds = tl.exp(-tl.abs(right - wrong))
    margin = 1 / (1 + odds) - odds / (1 + odds)
    return tl.where(step, tl.where(right < wrong, -margin, margin), 2.0), step


@triton.jit(do_not_specialize=["length"])
def min_form_kernel(logits, is_step, out, length, sharpness, MODE: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * length
    logits, is_step, out = logits + 2 * start, is_step + start, out + start
    worst, worst_column, total = 2.0, 0, 0.0
    if MODE != "unweighted":
        for first in range(0, length, BLOCK):
            scores, step = _load_scores(logits, is_step, first + tl.arange(0, BLOCK), length)
            lowest, column = tl.min(scores, 0, return_indices=True, return_indices_tie_break_left=True)
            worst_column = tl.where(lowest < worst, first + column, worst_column)
            lowest = tl.minimum(lowest, worst)
            mass = tl.where(step, tl.exp((lowest - scores) * sharpness), 0.0)
            total = total * tl.exp((lowest - worst) * sharpness) + tl.sum(mass)
            worst = lowest
    for first in range(0, length, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        scores, step = _load_scores(logits, is_step, columns, length)
        if MODE == "soft":
            scores *= tl.exp((worst - scores) * sharpness) / tl.maximum(total, 1.0)  # 0 only in a row without steps
        if MODE == "strict":
            step &= columns == worst_column
        tl.store(out + columns, tl.where(step, scores, 0.0), mask=columns < length)


def weighted_scores(logits: Tensor, is_step: Tensor, temperature: float | None) -> Tensor:
    rows, length = is_step.shape
    out = logits.new_empty(rows, length, dtype=torch.float32)
    mode = "unweighted" if temperature is None else "soft" if temperature else "strict"
    sharpness = 1 / temperature if temperature else 1.0
    min_form_kernel[(rows,)](logits.contiguous(), is_step.contiguous(), out, length, sharpness, mode, 1024)
    return out
