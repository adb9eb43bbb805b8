"""The embedded engine's work on heads: RoPE on a fused projection, and attention for one new token a row."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import float32, prange
from numpy import ndarray

from prime_megatron.kernels.numba.compiling import add, exp, fma, inline, inverse_rms, kernel, narrow, widen


@kernel
def split_heads(
    qkv: ndarray, gains: ndarray, eps: float32, turns: ndarray, queries: ndarray, keys_values: ndarray
) -> None:
    """Heads [T, heads + 2 * kv_heads, D] with `gains` are normalised. Then each pair is multiplied by its turn."""
    heads, size = queries.shape[1:]
    for token in prange(len(qkv)):
        x = np.empty(size, np.float32)
        for head in range(qkv.shape[1]):
            for i in range(size):
                x[i] = widen(qkv[token, head, i])
            if head < len(gains):
                inverse = inverse_rms(qkv[token, head], eps)
                for i in range(size):
                    x[i] *= inverse * widen(gains[head, i])
            out = queries[token, head] if head < heads else keys_values[token, head - heads]
            for i in range(size // 2):
                turned = complex(x[2 * i], x[2 * i + 1]) * turns[token, head, i]
                out[2 * i], out[2 * i + 1] = narrow(turned.real), narrow(turned.imag)


@inline
def _score(queries: ndarray, keys: ndarray, scores: ndarray, first: int, count: int, group: int, size: int) -> None:
    for token in range(count):
        for head in range(group):
            score = float32(0)
            for i in range(size):
                score = add(score, queries[head, i] * widen(keys[token, i]))
            scores[head, np.uintp(first + token)] = score


@inline
def _softmax(scores: ndarray) -> None:
    peak, total = scores[0], float32(0)
    for i in range(len(scores)):
        peak = max(peak, scores[i])
    for i in range(len(scores)):
        scores[i] = exp(scores[i] - peak)
        total = add(total, scores[i])
    inverse = float32(1) / total
    for i in range(len(scores)):
        scores[i] *= inverse


@inline
def _mix(mixed: ndarray, values: ndarray, weights: ndarray, first: int, count: int, group: int, size: int) -> None:
    for token in range(count):
        for head in range(group):
            weight = weights[head, np.uintp(first + token)]
            for i in range(size):
                mixed[head, i] = fma(weight, widen(values[token, i]), mixed[head, i])


@cache
def step_attention(group: int, size: int) -> Callable[..., None]:
    """For `group` query heads of `size` to a KV head. As constants, they let the inner loops be unrolled."""

    @kernel
    def attend(
        queries: ndarray,  # [rows, heads, D]
        keys_values: ndarray,  # [rows, 2 * kv_heads, D], of the new tokens: they are stored in `responses`
        mean_keys: ndarray,  # [rows, kv_heads, D]
        prompts: ndarray,  # [2, slots, kv_heads, length, D]
        responses: ndarray,  # the same, with a slot for each row
        places: ndarray,  # [rows, 3]: its prompt's slot and length, and its own length so far
        out: ndarray,  # [rows, heads * D]
    ) -> None:
        rows, kv_heads, _ = mean_keys.shape
        for job in prange(kv_heads * rows):  # a group's rows follow each other, so its prompt stays in cache
            kv_head, row = divmod(np.intp(job), rows)
            slot, shared, own = places[row, 0], places[row, 1], places[row, 2] + 1
            keys, values = responses[0, row, kv_head], responses[1, row, kv_head]
            for i in range(size):
                keys[own - 1, i] = narrow(widen(keys_values[row, kv_head, i]) - widen(mean_keys[row, kv_head, i]))
                values[own - 1, i] = keys_values[row, kv_heads + kv_head, i]
            asking, mixed = np.empty((group, size), np.float32), np.empty((group, size), np.float32)
            for head in range(group):
                for i in range(size):
                    asking[head, i], mixed[head, i] = widen(queries[row, kv_head * group + head, i]), 0
            scores = np.empty((group, shared + own), np.float32)
            _score(asking, prompts[0, slot, kv_head], scores, 0, shared, group, size)
            _score(asking, keys, scores, shared, own, group, size)
            for head in range(group):
                _softmax(scores[head])
            _mix(mixed, prompts[1, slot, kv_head], scores, 0, shared, group, size)
            _mix(mixed, values, scores, shared, own, group, size)
            for head in range(group):
                result = out[row, (kv_head * group + head) * size :]
                for i in range(size):
                    result[i] = narrow(mixed[head, i])

    return attend
