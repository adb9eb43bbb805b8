"""The parts of a layer that are not matrix products: RoPE, SwiGLU and RMSNorm."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, backend: str) -> Tensor:
    """RoPE that pairs the two halves of a head. x [T, heads, D]; cos and sin fp32 [T, D/2]."""
    first, second = x.float().chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def swiglu(x: Tensor, *, backend: str) -> Tensor:
    """[..., 2F] (gate, then up) -> [..., F]."""
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, backend: str) -> Tensor:
    """Over the last dimension, with statistics in fp32."""
    return F.rms_norm(x, weight.shape, weight, eps)
