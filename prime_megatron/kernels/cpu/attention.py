"""Attention as batched matrix products over blocks of queries, which in bf16 is far faster than torch's CPU kernel.

Scores and probabilities are rounded to the inputs' dtype, as in Hugging Face's eager attention.
The query heads that share a key head become rows of one product.
"""

from typing import Any

import torch
from torch import Tensor

from prime_megatron.kernels.cpu.blocks import Bucket, plan_blocks
from prime_megatron.kernels.segments import Segments
from prime_megatron.kernels.sizes import CPU_KEPT_KEYS


def _gather(x: Tensor, bucket: Bucket) -> Tensor:
    """[T * kv_heads, group, D] -> [kv_heads * blocks, queries * group, D]"""
    return x.index_select(0, bucket.query_rows).view(bucket.matrices, -1, x.shape[-1])


def _visible(kv: Tensor, bucket: Bucket) -> tuple[Tensor, ...]:
    """[2 * kv_heads, T, D] -> keys and values [kv_heads * blocks, keys, D]"""
    return kv.index_select(1, bucket.key_tokens).view(2, bucket.matrices, -1, kv.shape[-1]).unbind()


def _probabilities(queries: Tensor, keys: Tensor, bucket: Bucket, scale: float) -> Tensor:
    scores = queries.new_empty(*queries.shape[:2], keys.shape[1]).baddbmm_(queries, keys.mT, beta=0, alpha=scale)
    blocks, _, masked_keys = bucket.mask.shape
    scores.unflatten(0, (-1, blocks))[..., -masked_keys:].add_(bucket.mask)
    return scores.softmax(-1)


class BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None, keep: bool
    ) -> Tensor:
        group, size = q.shape[1] // k.shape[1], q.shape[2]
        plan = plan_blocks(segments, k.shape[1], group, q.dtype, window)
        rows, kv = q.reshape(-1, group, size), torch.cat([k.transpose(0, 1), v.transpose(0, 1)])
        mixed, kept = q.new_empty(plan.rows, group, size), []
        for bucket in plan.buckets:
            queries, (keys, values) = _gather(rows, bucket), _visible(kv, bucket)
            probabilities = _probabilities(queries, keys, bucket, scale)
            torch.bmm(probabilities, values, out=mixed[bucket.results].view_as(queries))
            if keep and keys.shape[1] <= CPU_KEPT_KEYS:
                kept.append(probabilities)
        ctx.save_for_backward(rows, kv, *kept)
        ctx.plan, ctx.scale = plan, scale
        return mixed.index_select(0, plan.result_of_row).view(q.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, kv, *kept), plan, size = ctx.saved_tensors, ctx.plan, grad.shape[2]
        grad_rows = grad.reshape(rows.shape)
        grad_queries, grad_kv = rows.new_empty(plan.rows, *rows.shape[1:]), torch.zeros_like(kv, dtype=torch.float32)
        for bucket in plan.buckets:
            queries, (keys, values), upstream = _gather(rows, bucket), _visible(kv, bucket), _gather(grad_rows, bucket)
            upstream.view(len(bucket.query_rows), -1).index_fill_(0, bucket.spare_rows, 0)
            was_kept = keys.shape[1] <= CPU_KEPT_KEYS
            probabilities = kept.pop(0) if was_kept else _probabilities(queries, keys, bucket, ctx.scale)
            grad_scores = torch._softmax_backward_data(upstream.bmm(values.mT), probabilities, -1, rows.dtype)
            grad_queries[bucket.results].view_as(queries).baddbmm_(grad_scores, keys, beta=0, alpha=ctx.scale)
            grad_visible = keys.new_empty(2, *keys.shape)
            grad_visible[0].baddbmm_(grad_scores.mT, queries, beta=0, alpha=ctx.scale)
            torch.bmm(probabilities.mT, upstream, out=grad_visible[1])
            grad_kv.index_add_(1, bucket.key_tokens, grad_visible.view(len(kv), -1, size).float())
        grad_k, grad_v = grad_kv.to(kv.dtype).transpose(0, 1).chunk(2, 1)
        grad_q = grad_queries.index_select(0, plan.result_of_row).view(grad.shape)
        return grad_q, grad_k, grad_v, None, None, None, None
