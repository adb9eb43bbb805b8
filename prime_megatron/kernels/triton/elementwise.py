# mypy: allow-untyped-defs
"""RoPE and SwiGLU, each pass in one kernel. No kernel is specialised on the number of tokens."""

import triton
import triton.language as tl
from torch import Tensor

_SWIGLU_BLOCK = 1024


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


def swiglu(x: Tensor) -> Tensor:
    return _swiglu(x, None, x.new_empty(*x.shape[:-1], x.shape[-1] // 2))


def swiglu_backward(x: Tensor, grad: Tensor) -> Tensor:
    return _swiglu(x, grad.contiguous(), x.new_empty(x.shape))


def _swiglu(x: Tensor, grad: Tensor | None, out: Tensor) -> Tensor:
    rows, width = x.shape[:-1].numel(), x.shape[-1] // 2
    swiglu_kernel[rows, triton.cdiv(width, _SWIGLU_BLOCK)](x.contiguous(), grad, out, width, _SWIGLU_BLOCK)
    return out
