"""The few compiled kernels of TransformerEngine 2.20 and of Apex that the product reaches, written in torch.

Names and argument orders are those of `transformer_engine_torch`.
"""

from collections import namedtuple
from enum import IntEnum

import torch

from tests.gpu_paths.pretend.attention import packed_attention
from tests.gpu_paths.pretend.memory import DeviceError, require_on_gpu

DType = IntEnum("DType", "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat4E2M1")
NVTE_Fused_Attn_Backend = IntEnum("NVTE_Fused_Attn_Backend", "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8")


class OpenEnumeration(type):
    """An enumeration that gains a member whenever one is asked for."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        member = cls(len(vars(cls)))
        setattr(cls, name, member)
        return member


NVTE_QKV_Layout = OpenEnumeration("NVTE_QKV_Layout", (int,), {})


def __getattr__(name):
    """TransformerEngine names hundreds of enumerations and kernels on import. Calling such a kernel is an error."""
    if name.startswith("_"):
        raise AttributeError(name)

    def unwritten(*_, **__):
        raise NotImplementedError(f"the pretend device has no kernel {name}")

    globals()[name] = OpenEnumeration(name, (int,), {}) if name[0].isupper() else unwritten
    return globals()[name]


def get_cudnn_version():
    return 92000


def get_cublasLt_version():
    return 130100


def get_fused_attn_backend(query):
    """cuDNN is assumed to take any shape. The one rule kept from the C++ is that a pack must give its token counts."""
    if query.qkv_layout == NVTE_QKV_Layout.NVTE_THD_THD_THD and not (query.num_tokens_q and query.num_tokens_kv):
        return NVTE_Fused_Attn_Backend.NVTE_No_Backend, "the token counts of a pack are missing"
    return NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen, ""


Attention = namedtuple("Attention", "query_offsets key_offsets q k v")


def _keys_to_the_left(window):
    left, right = window
    assert right == 0
    return None if left == -1 else left


def fused_attn_fwd(longest_query, longest_key, is_training, scale, *rest):
    given = Attention(*rest[10:15])
    output = packed_attention(*given[2:], *given[:2], longest_query, longest_key, scale, _keys_to_the_left(rest[8]))
    return [output, output.new_zeros(1), output.new_zeros(2)]  # then the softmax's statistics, and the random state


def fused_attn_bwd(longest_query, longest_key, scale, *rest):
    given, output_gradient = Attention(*rest[14:19]), rest[20]
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in given[2:]]
        output = packed_attention(*leaves, *given[:2], longest_query, longest_key, scale, _keys_to_the_left(rest[11]))
    gradients = torch.autograd.grad(output, leaves, output_gradient.view_as(output))
    return [*(gradient.contiguous() for gradient in gradients), None, None]


def _rotate(x, angles, offsets, direction):
    """Positions restart at each of `offsets`. The dimensions beyond those of `angles` stay as they are."""
    require_on_gpu("fused RoPE", x, angles, offsets)
    tokens = offsets.new_ones(len(x)).cumsum(0) - 1
    positions = tokens - offsets[torch.bucketize(tokens, offsets.long(), right=True) - 1]
    turned = direction * angles[positions, 0]
    part, rest = x.float().tensor_split([angles.shape[-1]], -1)
    front, back = part.chunk(2, -1)
    return torch.cat([part * turned.cos() + torch.cat([-back, front], -1) * turned.sin(), rest], -1).to(x.dtype)


def fused_rope_forward(x, angles, start_positions, layout, interleaved, offsets, cp_size, cp_rank):
    assert start_positions is None and not interleaved and cp_size == 1
    return _rotate(x, angles, offsets, 1)


def fused_rope_backward(gradient, angles, start_positions, layout, interleaved, offsets, cp_size, cp_rank):
    return _rotate(gradient, angles, offsets, -1)


def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, out_dtype, bias, *rest, **options):
    """cuBLAS's column-major a × b, which is b @ a in torch. In a backward pass `bias` asks for its gradient."""
    _, gelu, _, is_backward, _, _, accumulate, _ = rest
    assert quantizer is None and not gelu
    require_on_gpu("a GEMM", a, b, out, bias)
    if not (a.is_contiguous() and b.is_contiguous()):
        raise DeviceError("TransformerEngine's GEMM takes only contiguous tensors")
    left = b.flatten(0, -2).T if transpose_b else b
    right = a.T if transpose_a else a.flatten(0, -2)
    product, bias_gradient = left.float() @ right.float(), None
    if bias is not None and is_backward:
        bias_gradient = b.flatten(0, -2).float().sum(0).to(bias.dtype)
    elif bias is not None:
        product = product + bias
    if out is None:
        out = product.to(b.dtype)
    elif accumulate:
        out += product.view_as(out)
    else:
        out.copy_(product.view_as(out))
    return out, bias_gradient, None, None


def rmsnorm_fwd(x, weight, epsilon, out, quantizer, dtype, margin, zero_centered):
    require_on_gpu("RMSNorm", x, weight)
    inverse_rms = torch.rsqrt(x.float().pow(2).mean(-1) + epsilon)
    return (x.float() * inverse_rms.unsqueeze(-1) * (weight.float() + zero_centered)).to(x.dtype), None, inverse_rms


def rmsnorm_bwd(gradient, x, inverse_rms, weight, margin, zero_centered):
    inverse_rms, gradient = inverse_rms.unsqueeze(-1), gradient.view_as(x).float()
    unit, pulled = x * inverse_rms, gradient * (weight.float() + zero_centered)
    x_gradient = inverse_rms * (pulled - unit * (pulled * unit).mean(-1, keepdim=True))
    return x_gradient.to(x.dtype), (gradient * unit).flatten(0, -2).sum(0).to(weight.dtype)


def scaled_masked_softmax_forward(x, masked, scale):
    require_on_gpu("the fused softmax", x, masked)
    return (x.float() * scale).masked_fill(masked, -10000).softmax(-1).to(x.dtype)


def multi_tensor_l2norm(chunk_size, overflow, lists, per_tensor):
    require_on_gpu("the fused norm", lists)
    return torch.cat([tensor.flatten() for tensor in lists[0]]).norm().reshape(1), None


def multi_tensor_adam(chunk_size, overflow, lists, lr, beta1, beta2, epsilon, step, decoupled, corrected, decay):
    require_on_gpu("the fused Adam", lists)
    assert decoupled and corrected
    for gradient, weight, first_moment, second_moment in zip(*lists, strict=True):
        first_moment.mul_(beta1).add_(gradient, alpha=1 - beta1)
        second_moment.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = (second_moment / (1 - beta2**step)).sqrt() + epsilon
        weight.mul_(1 - lr * decay).addcdiv_(first_moment, spread, value=-lr / (1 - beta1**step))


def wgrad_gemm_accum_fp32(x, output_gradient, buffer):
    """Apex's kernel, which adds a linear's weight gradient straight into the float32 buffer."""
    require_on_gpu("Apex's gradient accumulation", x, output_gradient, buffer)
    buffer.addmm_(output_gradient.flatten(0, -2).T.float(), x.flatten(0, -2).float())
