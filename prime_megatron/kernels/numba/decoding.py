"""The embedded engine's work on heads: RoPE on a fused projection, and attention for one new token a row."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from llvmlite.ir import VectorType
from numba import float32, prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from prime_megatron.kernels.numba.compiling import add, exp, inline, inverse_rms, kernel, narrow, widen
from prime_megatron.kernels.numba.vectors import CACHE_LINE, FLOAT, Code, address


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


def _tokens(code: Code, group: int, size: int, where: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Writes the loop over the tokens. Gives its body a key or value, and the addresses of its heads' scores."""
    first, count, scores, stride, ahead = where
    with cgutils.for_range(code.builder, count) as loop:
        for line in range(-(-2 * size // CACHE_LINE)):
            code.prefetch(code.at(code.at(ahead, loop.index, 2 * size), line, CACHE_LINE))
        own_scores = [code.at(code.at(scores, loop.index, 4), head, stride) for head in range(group)]
        yield code.load_bfloat16(code.at(first, loop.index, 2 * size), size), own_scores


@inline
def _span(tokens: ndarray, scores: ndarray, ahead: ndarray) -> tuple[int, ...]:
    """Keys or values [count, D] with their scores [group, count]. As many tokens of `ahead` are fetched meanwhile."""
    return address(tokens), len(tokens), address(scores), scores.strides[0], address(ahead)


@intrinsic(prefer_literal=True)
def _score(_: Any, group: Any, size: Any, queries: Any, span: Any) -> tuple[Any, Callable[..., Any]]:
    """scores = queries @ keys.T"""
    heads, lanes = group.literal_value, size.literal_value

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        code = Code(builder)
        asking = [code.load(code.at(values[2], head, 4 * lanes), VectorType(FLOAT, lanes)) for head in range(heads)]
        for key, scores in _tokens(code, heads, lanes, cgutils.unpack_tuple(builder, values[3])):
            for query, score in zip(asking, scores, strict=True):
                terms = FLOAT(-0.0), builder.fmul(query, key)
                code.store(code.call(f"vector.reduce.fadd.v{lanes}f32", FLOAT, *terms, fastmath=["reassoc"]), score)

    return types.none(group, size, queries, span), emit


@intrinsic(prefer_literal=True)
def _mix(_: Any, group: Any, size: Any, mixed: Any, span: Any) -> tuple[Any, Callable[..., Any]]:
    """mixed += scores @ values"""
    heads, lanes = group.literal_value, size.literal_value

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        code = Code(builder)
        places = [code.at(values[2], head, 4 * lanes) for head in range(heads)]
        sums = [cgutils.alloca_once_value(builder, code.load(place, VectorType(FLOAT, lanes))) for place in places]
        for value, weights in _tokens(code, heads, lanes, cgutils.unpack_tuple(builder, values[3])):
            for total, weight in zip(sums, weights, strict=True):
                terms = code.repeated(code.load(weight, FLOAT), lanes), value, builder.load(total)
                builder.store(code.call(f"fma.v{lanes}f32", value.type, *terms), total)
        for total, place in zip(sums, places, strict=True):
            code.store(builder.load(total), place)

    return types.none(group, size, mixed, span), emit


@intrinsic
def _maximum(_: Any, a: Any, b: Any) -> tuple[Any, Callable[..., Any]]:
    """Unlike `max`, this vectorises as a running maximum."""
    return float32(float32, float32), lambda _, builder, __, values: Code(builder).call("maximum.f32", FLOAT, *values)


@inline
def _softmax(scores: ndarray) -> float32:
    """Leaves the exponentials, and returns the inverse of their sum."""
    peak, total = scores[0], float32(0)
    for i in range(len(scores)):
        peak = _maximum(peak, scores[i])
    for i in range(len(scores)):
        scores[i] = exp(scores[i] - peak)
        total = add(total, scores[i])
    return float32(1) / total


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
            keys, values = responses[0, row, kv_head, :own], responses[1, row, kv_head, :own]
            prompt_keys, prompt_values = prompts[0, slot, kv_head, :shared], prompts[1, slot, kv_head, :shared]
            for i in range(size):
                keys[own - 1, i] = narrow(widen(keys_values[row, kv_head, i]) - widen(mean_keys[row, kv_head, i]))
                values[own - 1, i] = keys_values[row, kv_heads + kv_head, i]
            asking, mixed = np.empty((group, size), np.float32), np.empty((group, size), np.float32)
            for head in range(group):
                for i in range(size):
                    asking[head, i], mixed[head, i] = widen(queries[row, kv_head * group + head, i]), 0
            scores = np.empty((group, (shared + own + 15) // 16 * 16), np.float32)  # whole vectors
            scores[:, shared + own :] = -np.inf
            _score(group, size, address(asking), _span(prompt_keys, scores, prompt_values))
            _score(group, size, address(asking), _span(keys, scores[:, shared:], values))
            inverses = np.empty(group, np.float32)
            for head in range(group):
                inverses[head] = _softmax(scores[head])
            after = min(row + 1, rows - 1)
            next_prompt, next_keys = prompts[0, places[after, 0], kv_head], responses[0, after, kv_head]
            _mix(group, size, address(mixed), _span(prompt_values, scores, next_prompt))
            _mix(group, size, address(mixed), _span(values, scores[:, shared:], next_keys))
            for head in range(group):
                result = out[row, (kv_head * group + head) * size :]
                for i in range(size):
                    result[i] = narrow(mixed[head, i] * inverses[head])

    return attend
