# mypy: allow-untyped-defs
"""RoPE, SwiGLU and RMSNorm, each pass in one kernel. No kernel is specialised on the number of tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SWIGLU_BLOCK = 1024
_NORM_TILE = 4096  # entries that a program holds at once
_NORM_PROGRAMS = 1024  # each sums the weight's gradient over its share of the rows


@triton.jit
def rotate_kernel(
    x, cos, sin, out, token_stride, head_stride, sign,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (heads < HEADS) & (columns < HALF)
    x += token * token_stride + heads.to(tl.int64) * head_stride + columns
    out += (token * HEADS + heads) * 2 * HALF + columns
    first, second = tl.load(x, mask=inside).to(tl.float32), tl.load(x + HALF, mask=inside).to(tl.float32)
    cosine = tl.load(cos + token * HALF + columns, mask=columns < HALF)
    sine = tl.load(sin + token * HALF + columns, mask=columns < HALF) * sign
    tl.store(out, first * cosine - second * sine, mask=inside)
    tl.store(out + HALF, second * cosine + first * sine, mask=inside)


@triton.jit
def swiglu_kernel(x, grad, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The forward pass when `grad` is None, otherwise the backward pass."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, narrow, wide = columns < WIDTH, row * WIDTH + columns, row * 2 * WIDTH + columns
    gate, up = tl.load(x + wide, mask=inside).to(tl.float32), tl.load(x + wide + WIDTH, mask=inside).to(tl.float32)
    opening = tl.sigmoid(gate)
    if grad is None:
        tl.store(out + narrow, gate * opening * up, mask=inside)
    else:
        opened = tl.load(grad + narrow, mask=inside).to(tl.float32) * opening
        tl.store(out + wide, opened * up * (1 + gate * (1 - opening)), mask=inside)
        tl.store(out + wide + WIDTH, opened * gate, mask=inside)


@triton.jit(do_not_specialize=["count"])
def norm_kernel(x, weight, out, count, stride, eps, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    values = tl.load(x + rows * stride + columns, mask=inside, other=0.0).to(tl.float32)
    gain = tl.load(weight + columns, mask=columns < WIDTH).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(out + rows * WIDTH + columns, values * inverse * gain, mask=inside)


@triton.jit(do_not_specialize=["count"])
def norm_backward_kernel(
    x, weight, grad, grad_x, grad_weights, count, stride, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    grad_gain = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (rows < count) & (columns < WIDTH)
        values = tl.load(x + rows * stride + columns, mask=inside, other=0.0).to(tl.float32)
        upstream = tl.load(grad + rows * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        normed, grad_normed = values * inverse, upstream * gain
        along = tl.sum(grad_normed * normed, 1, keep_dims=True) / WIDTH
        tl.store(grad_x + rows * WIDTH + columns, (grad_normed - normed * along) * inverse, mask=inside)
        grad_gain += tl.where(inside, upstream * normed, 0.0)
    grad_weights += tl.program_id(0) * WIDTH + columns
    tl.store(grad_weights, tl.sum(grad_gain, 0, keep_dims=True), mask=columns < WIDTH)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    x = _unit_stride(x)
    tokens, heads, width = x.shape
    out = x.new_empty(x.shape)
    head_block = min(triton.next_power_of_2(heads), 16)
    rotate_kernel[tokens, triton.cdiv(heads, head_block)](
        x, cos.contiguous(), sin.contiguous(), out, x.stride(0), x.stride(1), sign,
        heads, width // 2, head_block, triton.next_power_of_2(width // 2),
    )  # fmt: skip
    return out


def swiglu(x: Tensor) -> Tensor:
    return _swiglu(x, None, x.new_empty(*x.shape[:-1], x.shape[-1] // 2))


def swiglu_backward(x: Tensor, grad: Tensor) -> Tensor:
    return _swiglu(x, grad.contiguous(), x.new_empty(x.shape))


def _swiglu(x: Tensor, grad: Tensor | None, out: Tensor) -> Tensor:
    rows, width = x.shape[:-1].numel(), x.shape[-1] // 2
    swiglu_kernel[rows, triton.cdiv(width, _SWIGLU_BLOCK)](x.contiguous(), grad, out, width, _SWIGLU_BLOCK)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, out = _unit_stride(x.reshape(-1, len(weight))), x.new_empty(x.shape)
    tiles, shape = _norm_tiles(x)
    norm_kernel[(tiles,)](x, weight, out, len(x), x.stride(0), eps, **shape)
    return out


def rms_norm_backward(x: Tensor, weight: Tensor, eps: float, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, grad_x = _unit_stride(x.reshape(-1, len(weight))), x.new_empty(x.shape)
    tiles, shape = _norm_tiles(x)
    grad_weights = x.new_empty(min(tiles, _NORM_PROGRAMS), len(weight), dtype=torch.float32)
    norm_backward_kernel[(len(grad_weights),)](
        x, weight, grad.contiguous(), grad_x, grad_weights, len(x), x.stride(0), eps, **shape
    )
    return grad_x, grad_weights.sum(0).to(weight.dtype)


def _norm_tiles(x: Tensor) -> tuple[int, dict[str, int]]:
    block = triton.next_power_of_2(x.shape[1])
    rows = max(_NORM_TILE // block, 1)
    shape = {"WIDTH": x.shape[1], "ROWS": rows, "BLOCK": block, "num_warps": min(rows * block // 512, 16)}
    return triton.cdiv(len(x), rows), shape


def _unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
