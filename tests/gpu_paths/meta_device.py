"""A GPU without memory or arithmetic: its tensors are on torch's `meta` device, and the other ranks are not there.

Megatron, TransformerEngine's Python and our own code run as they are. A compiled kernel allocates its results and no
workspace. The host's tensors stay real, because packing reads their values.
"""

import os
from contextlib import contextmanager
from importlib import import_module

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.overrides import TorchFunctionMode

from tests.gpu_paths.pretend import compiled_kernels, cuda, fla, transformer_engine
from tests.gpu_paths.pretend.memory import GPU, HOST, device_type
from tests.gpu_paths.pretend.tensors import function_name, keep_on_in_backward


def _move(tensor, *arguments, device=None, dtype=None, non_blocking=False, **options):
    """`Tensor.to`. What reaches the host is zeros."""
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            device, dtype = GPU if argument.is_meta else HOST, argument.dtype
        elif isinstance(argument, torch.dtype):
            dtype = argument
        elif not isinstance(argument, bool):
            device = argument
    dtype = dtype or tensor.dtype
    if device is None:
        return tensor.to(dtype, **options)
    if device_type(device) != HOST:
        return tensor.to("meta", dtype, **options)
    return torch.zeros(tensor.shape, dtype=dtype) if tensor.is_meta else tensor.to(dtype, **options)


class _FusedNorm(torch.autograd.Function):
    """On CUDA, `F.rms_norm` is one kernel that saves its input. Elsewhere it is made of operators that save more."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, _):
        return tuple(map(torch.empty_like, ctx.saved_tensors[:2]))


class _FusedAttention(torch.autograd.Function):
    """On CUDA, `F.scaled_dot_product_attention` is one kernel too, which saves no score."""

    @staticmethod
    def forward(ctx, q, k, v):
        output = torch.empty_like(q)
        ctx.save_for_backward(q, k, v, output, q.new_empty(q.shape[:-1], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx, _):
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


_FOR_ANY_TENSOR = {
    "to": _move,
    "cuda": lambda tensor, *_, **__: _move(tensor, GPU),
    "cpu": lambda tensor: _move(tensor, HOST),
    "pin_memory": lambda tensor: tensor,
}
_FOR_META_TENSORS = {
    "device": lambda _: torch.device(GPU, 0),
    "is_cuda": lambda _: True,
    "type": lambda tensor, *dtype: tensor.type(*dtype) if dtype else tensor.type().replace("meta", GPU),
    "item": lambda _: 1.0,  # the gradient's norm
    "__float__": lambda _: 1.0,
    "rms_norm": lambda x, _, weight=None, eps=None: _FusedNorm.apply(x, weight),
    "scaled_dot_product_attention": lambda q, k, v, *_, **__: _FusedAttention.apply(q, k, v),
}


class MetaAsCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs, first = function_name(function), dict(kwargs or {}), args[0] if args else None
        if isinstance(first, torch.Tensor):
            handlers = _FOR_ANY_TENSOR | (_FOR_META_TENSORS if first.is_meta else {})
            if name in handlers:
                return handlers[name](*args, **kwargs)
        if name in ("device", "_parse_to"):  # a CPU build cannot tell which kind of device a bare number is
            return function(*((GPU, *args[1:]) if isinstance(first, int) else args), **kwargs)
        if kwargs.get("device") is not None and device_type(kwargs["device"]) == GPU:
            kwargs["device"] = "meta"
        return function(*args, **kwargs)


def _gemm(a, transpose_a, b, transpose_b, out, quantizer, out_dtype, bias, *rest, **_):
    rows = b.shape[-1:] if transpose_b else b.shape[:-1]
    product = b.new_empty(*rows, len(a) if transpose_a else a.shape[-1]) if out is None else out
    is_backward = rest[3]
    return product, torch.empty_like(bias) if is_backward and bias is not None else None, None, None


def _attention(longest_query, longest_key, is_training, scale, *rest):
    queries = compiled_kernels.Attention(*rest[10:15]).q
    statistics = queries.new_empty(queries.shape[:2], dtype=torch.float32)
    return [_like(queries), statistics, queries.new_empty(2, dtype=torch.long)]


def _attention_backward(longest_query, longest_key, scale, *rest):
    return [*map(_like, compiled_kernels.Attention(*rest[14:19])[2:]), None, None]


def _like(tensor, *_):
    return tensor.new_empty(tensor.shape)


_KERNEL_RESULTS = {
    "generic_gemm": _gemm,
    "fused_attn_fwd": _attention,
    "fused_attn_bwd": _attention_backward,
    "fused_rope_forward": _like,
    "fused_rope_backward": _like,
    "rmsnorm_fwd": lambda x, *_: (_like(x), None, x.new_empty(x.shape[:-1], dtype=torch.float32)),
    "rmsnorm_bwd": lambda gradient, x, statistics, weight, *_: (_like(x), _like(weight)),
    "multi_tensor_l2norm": lambda chunk_size, overflow, *_: (overflow.new_empty(1, dtype=torch.float32), None),
    "multi_tensor_adam": lambda *_: None,
    "wgrad_gemm_accum_fp32": lambda *_: None,
}


def install():
    """Before Megatron is imported."""
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
    cuda.install()
    keep_on_in_backward(MetaAsCuda)
    import_module("triton.runtime.interpreter").GridExecutor.__call__ = lambda *_, **__: None
    vars(compiled_kernels).update(_KERNEL_RESULTS)
    transformer_engine.install()
    fla.install()
    # On a GPU, `torch.compile` makes one kernel of each.
    swiglu = import_module("megatron.core.fusions.fused_bias_swiglu")
    swiglu.swiglu = lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    swiglu.swiglu_back = lambda gradient, x: _like(x)


@contextmanager
def one_rank_of(ranks, rank):
    """Every process group is torch's `fake` one, and every other rank is taken to send the same objects as this one."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    create_group = distributed_c10d._new_process_group_helper

    def create_fake(size, own, members, backend, *args, **kwargs):
        return create_group(size, own, members, dist.Backend("fake"), *args, **kwargs)

    def gather_copies(values, value, group=None):
        values[:] = [value] * len(values)

    distributed_c10d._new_process_group_helper, dist.all_gather_object = create_fake, gather_copies
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    with MetaAsCuda():
        yield
