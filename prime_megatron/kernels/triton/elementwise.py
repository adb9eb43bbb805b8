# mypy: allow-untyped-defs
"""RoPE, gated activations and RMSNorm, each pass in one kernel. No kernel is specialised on the number of tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GLU_BLOCK = 1024
_NORM_TILE = 4096
_NORM_BACKWARD_STEPS = 16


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
def glu_kernel(x, grad, out, GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The forward pass when `grad` is None, otherwise the backward pass."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, narrow, wide = columns < WIDTH, row * WIDTH + columns, row * 2 * WIDTH + columns
    gate, up = tl.load(x + wide, mask=inside).to(tl.float32), tl.load(x + wide + WIDTH, mask=inside).to(tl.float32)
    if GELU:  # (1 + tanh(u)) / 2 is sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3)
        opening = tl.sigmoid(1.5957691216 * gate * (1 + 0.044715 * gate * gate))
        slope = 1.5957691216 * gate * (1 + 3 * 0.044715 * gate * gate)
    else:
        opening, slope = tl.sigmoid(gate), gate
    if grad is None:
        tl.store(out + narrow, gate * opening * up, mask=inside)
    else:
        opened = tl.load(grad + narrow, mask=inside).to(tl.float32) * opening
        tl.store(out + wide, opened * up * (1 + slope * (1 - opening)), mask=inside)
        tl.store(out + wide + WIDTH, opened * gate, mask=inside)


@triton.jit(do_not_specialize=["count"])
def rms_norm_kernel(
    x, weight, grad, out, weight_grads, count, eps,
    WIDTH: tl.constexpr, STEPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The forward pass when `grad` is None. In the backward pass each program writes a row of `weight_grads`."""
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gain = tl.load(weight + columns, mask=columns < WIDTH, other=0).to(tl.float32)[None, :]
    weight_grad = tl.zeros((BLOCK,), tl.float32)
    for step in range(STEPS):
        rows = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        inside, at = (rows < count) & (columns[None, :] < WIDTH), rows * WIDTH + columns[None, :]
        values = tl.load(x + at, mask=inside, other=0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
        normed = values * inverse
        if grad is None:
            tl.store(out + at, normed * gain, mask=inside)
        else:
            upstream = tl.load(grad + at, mask=inside, other=0).to(tl.float32)
            weight_grad += tl.sum(upstream * normed, 0)
            along = tl.sum(upstream * gain * normed, 1)[:, None] / WIDTH
            tl.store(out + at, (upstream * gain - normed * along) * inverse, mask=inside)
    if grad is not None:
        tl.store(weight_grads + program * WIDTH + columns, weight_grad, mask=columns < WIDTH)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    x = x if x.stride(-1) == 1 else x.contiguous()
    tokens, heads, width = x.shape
    out = x.new_empty(x.shape)
    head_block = min(triton.next_power_of_2(heads), 16)
    rotate_kernel[tokens, triton.cdiv(heads, head_block)](
        x, cos.contiguous(), sin.contiguous(), out, x.stride(0), x.stride(1), sign,
        heads, width // 2, head_block, triton.next_power_of_2(width // 2),
    )  # fmt: skip
    return out


def glu(x: Tensor, gelu: bool) -> Tensor:
    return _glu(x, gelu, None, x.new_empty(*x.shape[:-1], x.shape[-1] // 2))


def glu_backward(x: Tensor, gelu: bool, grad: Tensor) -> Tensor:
    return _glu(x, gelu, grad.contiguous(), x.new_empty(x.shape))


def _glu(x: Tensor, gelu: bool, grad: Tensor | None, out: Tensor) -> Tensor:
    rows, width = x.shape[:-1].numel(), x.shape[-1] // 2
    glu_kernel[rows, triton.cdiv(width, _GLU_BLOCK)](x.contiguous(), grad, out, gelu, width, _GLU_BLOCK)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, count, (rows, block) = x.new_empty(x.shape), x.shape[:-1].numel(), _norm_tile(len(weight))
    rms_norm_kernel[(triton.cdiv(count, rows),)](
        x.contiguous(), weight, None, out, None, count, eps, len(weight), 1, rows, block, num_warps=8
    )
    return out


def rms_norm_backward(x: Tensor, weight: Tensor, eps: float, grad: Tensor) -> tuple[Tensor, Tensor]:
    grad_x, count, (rows, block) = x.new_empty(x.shape), x.shape[:-1].numel(), _norm_tile(len(weight))
    programs = triton.cdiv(count, rows * _NORM_BACKWARD_STEPS)
    weight_grads = x.new_empty(programs, len(weight), dtype=torch.float32)
    rms_norm_kernel[(programs,)](
        x.contiguous(), weight, grad.contiguous(), grad_x, weight_grads, count, eps,
        len(weight), _NORM_BACKWARD_STEPS, rows, block, num_warps=8,
    )  # fmt: skip
    return grad_x, weight_grads.sum(0).to(weight.dtype)


def _norm_tile(width: int) -> tuple[int, int]:
    """Return the rows and the columns that a program normalises at a time."""
    block = triton.next_power_of_2(width)
    return max(_NORM_TILE // block, 1), block
