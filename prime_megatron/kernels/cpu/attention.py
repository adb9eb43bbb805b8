"""Attention as plain matrix products over blocks of queries, which in bf16 is far faster than torch's CPU kernel.

Scores and probabilities are rounded to the inputs' dtype, as in Hugging Face's eager attention.
The query heads that share a key head become rows of one product: queries are laid out [kv_heads, T * group, D].
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from prime_megatron.kernels.segments import Segments

_BLOCK = 128  # query tokens
_KEY_MULTIPLE = 32  # oneDNN compiles a kernel for each new shape. Keys added to round up are masked as future ones.
_KEPT_KEYS = 512  # blocks with no more keys save their probabilities; others compute them again


def _group_rows(x: Tensor, kv_heads: int) -> Tensor:
    """[T, heads, D] -> [kv_heads, T * group, D]"""
    return x.unflatten(1, (kv_heads, -1)).transpose(0, 1).reshape(kv_heads, -1, x.shape[-1])


def _ungroup_rows(x: Tensor, tokens: int) -> Tensor:
    return x.unflatten(1, (tokens, -1)).transpose(0, 1).reshape(tokens, -1, x.shape[-1])


def _visible(kv: Tensor, prefix: slice, own: slice) -> Tensor:
    """A segment's keys and values out of the pack's [2, kv_heads, T, D], with zeros to round their number up."""
    padding = -(prefix.stop - prefix.start + own.stop - own.start) % _KEY_MULTIPLE
    return torch.cat([kv[:, :, prefix], kv[:, :, own], kv.new_zeros(*kv.shape[:2], padding, kv.shape[3])], 2)


def _blocks(prefix: slice, own: slice, group: int) -> Iterator[tuple[slice, int, int]]:
    """Each block's rows, the number of keys before its first token, and the number of keys it needs, rounded up."""
    for start in range(own.start, own.stop, _BLOCK):
        stop, past = min(start + _BLOCK, own.stop), prefix.stop - prefix.start + start - own.start
        yield slice(start * group, stop * group), past, -(-(past + stop - start) // _KEY_MULTIPLE) * _KEY_MULTIPLE


@cache
def _causal_bias(group: int, dtype: torch.dtype) -> Tensor:
    return torch.full((_BLOCK, _BLOCK + _KEY_MULTIPLE), -torch.inf, dtype=dtype).triu(1).repeat_interleave(group, 0)


def _probabilities(queries: Tensor, keys: Tensor, past: int, group: int, scale: float) -> Tensor:
    scores = queries.new_empty(*queries.shape[:2], keys.shape[1]).baddbmm_(queries, keys.mT, beta=0, alpha=scale)
    recent = scores[..., past:]
    recent += _causal_bias(group, scores.dtype)[: recent.shape[1], : recent.shape[2]]
    return scores.softmax(-1)


class BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, keep: bool) -> Tensor:
        group = q.shape[1] // k.shape[1]
        queries, kv = _group_rows(q, k.shape[1]), torch.stack([k.transpose(0, 1), v.transpose(0, 1)])
        outputs, kept = [], []
        for prefix, own in segments.spans:
            keys, values = _visible(kv, prefix, own)
            for rows, past, width in _blocks(prefix, own, group):
                probabilities = _probabilities(queries[:, rows], keys[:, :width], past, group, scale)
                outputs.append(probabilities.bmm(values[:, :width]))
                if keep and width <= _KEPT_KEYS:
                    kept.append(probabilities)
        ctx.save_for_backward(queries, kv, *kept)
        ctx.segments, ctx.scale = segments, scale
        return _ungroup_rows(torch.cat(outputs, 1), len(q))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, kv, *kept = ctx.saved_tensors
        group, upstream = grad.shape[1] // len(queries), _group_rows(grad, len(queries))
        grad_queries, grad_kv = [], torch.zeros_like(kv, dtype=torch.float32)
        for prefix, own in ctx.segments.spans:
            keys, values = visible = _visible(kv, prefix, own)
            grad_keys, grad_values = grad_visible = torch.zeros_like(visible, dtype=torch.float32)
            for rows, past, width in _blocks(prefix, own, group):
                q, k, grad_out = queries[:, rows].contiguous(), keys[:, :width], upstream[:, rows].contiguous()
                probabilities = kept.pop(0) if width <= _KEPT_KEYS else _probabilities(q, k, past, group, ctx.scale)
                grad_scores = torch._softmax_backward_data(
                    grad_out.bmm(values[:, :width].mT), probabilities, -1, q.dtype
                )
                grad_queries.append(grad_scores.bmm(k))
                grad_keys[:, :width].add_(grad_scores.mT.bmm(q), alpha=ctx.scale)
                grad_values[:, :width].add_(probabilities.mT.bmm(grad_out))
            shared = prefix.stop - prefix.start
            grad_kv[:, :, prefix].add_(grad_visible[:, :, :shared])
            grad_kv[:, :, own].add_(grad_visible[:, :, shared : shared + own.stop - own.start])
        grad_k, grad_v = grad_kv.to(kv.dtype).transpose(1, 2)
        return _ungroup_rows(torch.cat(grad_queries, 1).mul_(ctx.scale), len(grad)), grad_k, grad_v, None, None, None
