"""RoPE, gated activations and RMSNorm with their own backward passes: fewer trips through memory, no saved copies."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _fp32_copy(x: Tensor) -> Tensor:
    return x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    cos, sin = torch.cat([cos, cos], -1)[:, None], torch.cat([-sin, sin], -1)[:, None]
    out = _fp32_copy(x)
    swapped = out.roll(x.shape[-1] // 2, -1)
    return out.mul_(cos).addcmul_(swapped, sin, value=sign).to(x.dtype)


def glu(x: Tensor, gelu: bool) -> Tensor:
    gate, up = x.chunk(2, -1)
    return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)).mul_(up)


def glu_backward(x: Tensor, gelu: bool, grad: Tensor) -> Tensor:
    grad_x, aten = x.new_empty(x.shape), torch.ops.aten
    (gate, up), (grad_gate, grad_up) = x.chunk(2, -1), grad_x.chunk(2, -1)
    if gelu:
        torch.mul(F.gelu(gate, approximate="tanh"), grad, out=grad_up)
        grad_gate.copy_(aten.gelu_backward(grad * up, gate, approximate="tanh"))
    else:
        aten.silu.out(gate, out=grad_up).mul_(grad)
        aten.silu_backward.grad_input(torch.mul(grad, up, out=grad_gate), gate, grad_input=grad_gate)
    return grad_x


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = _fp32_copy(x)
    return out.mul_(_inverse_rms(out, eps)).mul_(weight.float()).to(x.dtype)


def rms_norm_backward(x: Tensor, weight: Tensor, eps: float, grad: Tensor) -> tuple[Tensor, Tensor]:
    width, gain = len(weight), weight.float()
    normed, upstream = _fp32_copy(x).view(-1, width), _fp32_copy(grad).view(-1, width)
    inverse = _inverse_rms(normed, eps)
    product = normed.mul_(inverse) * upstream
    grad_x = upstream.mul_(gain).addcmul_(normed, (product @ gain)[:, None], value=-1 / width).mul_(inverse)
    return grad_x.to(x.dtype).view(x.shape), product.sum(0).to(weight.dtype)
