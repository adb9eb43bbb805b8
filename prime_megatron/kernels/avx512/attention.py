"""Causal attention over a pack. A job is one segment and one key head, and takes its queries COLUMNS at a time.

Scores are held [keys, queries], so that a softmax adds whole rows and never sums within a vector. The backward pass
computes them again.
"""

from typing import Any

import numpy as np
import torch
from numba import float32, prange
from numpy import ndarray
from torch import Tensor

from prime_megatron.kernels.avx512.panels import column_panels, new_panels, pack_columns, pack_rows
from prime_megatron.kernels.avx512.tiles import COLUMNS, multiply
from prime_megatron.kernels.numba.compiling import exp, fma, inline, kernel, narrow
from prime_megatron.kernels.segments import Segments


class TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
        assert q.dtype == torch.bfloat16
        key_tokens = torch.arange(len(k)) if segments.key_index is None else segments.key_index
        ctx.layout = *segments.offsets, key_tokens, np.float32(scale)
        # A key head's query heads become one row: [T, kv_heads, group * D].
        inputs = [x.contiguous().view(len(k), k.shape[1], -1) for x in (q, k, v)]
        ctx.save_for_backward(*inputs)
        out = torch.empty_like(inputs[0])
        _forward(*inputs, *ctx.layout, out)
        return out.view(q.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v), (*_, key_tokens, _) = ctx.saved_tensors, ctx.layout
        grad_q, grad_kv = torch.empty_like(q), torch.zeros(2, k.shape[1], *k.shape[::2])
        by_segment = torch.empty(2, k.shape[1], len(key_tokens), k.shape[2])
        _backward(q, k, v, *ctx.layout, grad.contiguous().view(q.shape), grad_q, by_segment, grad_kv)
        return grad_q.view(grad.shape), *grad_kv.to(k.dtype).transpose(1, 2), None, None


@inline
def _gather(x: ndarray, tokens: ndarray, head: int, size: int) -> ndarray:
    out = np.empty((len(tokens), x.shape[2]), np.uint16)
    for row in range(len(tokens)):
        source, target = x[tokens[row], head], out[row]
        for i in range(len(target)):
            target[i] = source[i]
    return out.reshape(-1, size)


@inline
def _scatter(rows: ndarray, tokens: ndarray, head: int, out: ndarray) -> None:
    by_token = rows.reshape(len(tokens), -1)
    for row in range(len(tokens)):
        source, target = by_token[row], out[tokens[row], head]
        for i in range(len(target)):
            target[i] = source[i]


@inline
def _dot(keys: ndarray, queries: ndarray, panel: ndarray, out: ndarray) -> None:
    """out = keys @ queries.T, for up to COLUMNS queries. Missing ones count as zeros."""
    if len(queries) < COLUMNS:
        panel[:] = 0
    pack_rows(queries.view(np.uint32), 0, panel)
    multiply(keys.view(np.uint32), panel, out, False)


@inline
def _softmax(scores: ndarray, scale: float32, shared: int, first: int, group: int) -> ndarray:
    """Leaves the exponentials, of query rows from `first` on, and returns the inverses of their sums."""
    peak, total = np.full(COLUMNS, -np.inf, np.float32), np.zeros(COLUMNS, np.float32)
    for key in range(len(scores)):
        row, blind = scores[key], np.int32((key - shared) * group - first)  # the queries that come before this key
        for i in range(COLUMNS):
            score = row[i] * scale if np.int32(i) >= blind else float32(-np.inf)
            row[i], peak[i] = score, score if score > peak[i] else peak[i]
    for key in range(len(scores)):
        row = scores[key]
        for i in range(COLUMNS):
            weight = float32(0) if row[i] == -np.inf else exp(row[i] - peak[i])
            row[i], total[i] = weight, total[i] + weight
    for i in range(COLUMNS):
        total[i] = float32(1) / total[i]
    return total


@inline
def _mix(weights: ndarray, panels: ndarray, pairs: ndarray, out: ndarray) -> None:
    """out = weights.T @ the panels' first rows"""
    pack_columns(weights, 0, pairs)
    left = pairs[: (len(weights) + 1) // 2].T[: len(out)]
    for number in range(len(panels)):
        multiply(left, panels[number], out[:, number * COLUMNS : (number + 1) * COLUMNS], None)


@inline
def _add_mixed(weights: ndarray, rows: ndarray, panel: ndarray, total: ndarray) -> None:
    """total += weights @ rows"""
    left = weights.view(np.uint32)[:, : (len(rows) + 1) // 2]
    for first in range(0, rows.shape[1], COLUMNS):
        pack_columns(rows, first, panel)
        multiply(left, panel, total[:, first : first + COLUMNS], True)


@kernel
def _forward(
    q: ndarray,
    k: ndarray,
    v: ndarray,
    starts: ndarray,
    key_starts: ndarray,
    key_tokens: ndarray,
    scale: float32,
    out: ndarray,
) -> None:
    count, size, group = len(starts) - 1, k.shape[2], q.shape[2] // k.shape[2]
    for job in prange(k.shape[1] * count):
        head, segment = divmod(np.intp(job), count)
        visible = key_tokens[key_starts[segment] : key_starts[segment + 1]]
        shared = len(visible) - (starts[segment + 1] - starts[segment])
        queries, keys = _gather(q, visible[shared:], head, size), _gather(k, visible, head, size)
        values, mixed = column_panels(_gather(v, visible, head, size)), np.empty_like(queries)
        panel, scores = new_panels(1, max(size, len(keys)))[0], new_panels(1, len(keys))[0].view(np.float32)
        weights = np.empty(scores.shape, np.uint16)
        for first in range(0, len(queries), COLUMNS):
            stop = min(first + COLUMNS, len(queries))
            seen = shared + (stop - 1) // group + 1
            _dot(keys[:seen], queries[first:stop], panel[: size // 2], scores)
            inverse = _softmax(scores[:seen], scale, shared, first, group)
            for key in range(seen):
                for i in range(COLUMNS):
                    weights[key, i] = narrow(scores[key, i] * inverse[i])
            _mix(weights[:seen], values, panel, mixed[first:stop])
        _scatter(mixed, visible[shared:], head, out)


@kernel
def _backward(
    q: ndarray,
    k: ndarray,
    v: ndarray,
    starts: ndarray,
    key_starts: ndarray,
    key_tokens: ndarray,
    scale: float32,
    grad: ndarray,
    grad_q: ndarray,
    by_segment: ndarray,  # [2, kv_heads, key tokens, D]: segments that share a prefix must not add to it at once
    grad_kv: ndarray,  # [2, kv_heads, T, D]
) -> None:
    count, size, group = len(starts) - 1, k.shape[2], q.shape[2] // k.shape[2]
    for job in prange(k.shape[1] * count):
        head, segment = divmod(np.intp(job), count)
        span = slice(key_starts[segment], key_starts[segment + 1])
        visible, grad_keys, grad_values = key_tokens[span], by_segment[0, head, span], by_segment[1, head, span]
        shared = len(visible) - (starts[segment + 1] - starts[segment])
        queries, upstream = _gather(q, visible[shared:], head, size), _gather(grad, visible[shared:], head, size)
        keys, values = _gather(k, visible, head, size), _gather(v, visible, head, size)
        key_panels, grad_queries = column_panels(keys), np.empty_like(queries)
        panel, wide = new_panels(1, max(size, len(keys), COLUMNS))[0], new_panels(2, len(keys)).view(np.float32)
        scores, slopes = wide[0], wide[1]
        weights, grad_scores = np.empty(scores.shape, np.uint16), np.empty(scores.shape, np.uint16)
        grad_keys.fill(0)
        grad_values.fill(0)
        for first in range(0, len(queries), COLUMNS):
            stop = min(first + COLUMNS, len(queries))
            seen = shared + (stop - 1) // group + 1
            _dot(keys[:seen], queries[first:stop], panel[: size // 2], scores)
            _dot(values[:seen], upstream[first:stop], panel[: size // 2], slopes)
            inverse, mean = _softmax(scores[:seen], scale, shared, first, group), np.zeros(COLUMNS, np.float32)
            for key in range(seen):
                for i in range(COLUMNS):
                    mean[i] = fma(scores[key, i] * inverse[i], slopes[key, i], mean[i])
            for key in range(seen):
                for i in range(COLUMNS):
                    weight = scores[key, i] * inverse[i]
                    weights[key, i] = narrow(weight)
                    grad_scores[key, i] = narrow(weight * scale * (slopes[key, i] - mean[i]))
            _add_mixed(weights[:seen], upstream[first:stop], panel, grad_values)
            _add_mixed(grad_scores[:seen], queries[first:stop], panel, grad_keys)
            _mix(grad_scores[:seen], key_panels, panel, grad_queries[first:stop])
        _scatter(grad_queries, visible[shared:], head, grad_q)
    for job in prange(2 * k.shape[1]):
        kind, head = divmod(np.intp(job), k.shape[1])
        for place in range(len(key_tokens)):
            source, target = by_segment[kind, head, place], grad_kv[kind, head, key_tokens[place]]
            for i in range(size):
                target[i] += source[i]
