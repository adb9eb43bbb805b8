"""Causal attention over a pack of sequences, some of which continue a shared prompt."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from prime_megatron.kernels.segments import Segments
from prime_megatron.kernels.sizes import round_up_coarsely

__all__ = ["Segments", "packed_attention"]

# cuDNN's time for a pair of tokens as a share of FlashAttention 2's, and what one more call costs, in such pairs.
# Fitted on an H100, with 16 heads of 128.
_CUDNN_PAIR_COST = 0.6
_CUDNN_CALL_COST = 2500**2
_CUDNN_HEAD_SIZE = 128  # whether torch lets cuDNN take larger heads depends on both their versions
_LEAST_WINDOW_BLOCK = 128


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, *, scale: float, backend: str, window: int | None = None
) -> Tensor:
    """q [T, heads, D], k and v [T, kv_heads, D] -> [T, heads, D].

    With a sliding `window`, a token sees that many tokens of its sequence at most, counting itself.
    """
    if window is not None and window >= max(segments.key_lengths):
        window = None
    if backend == "cpu":
        from prime_megatron.kernels.cpu.attention import BlockedAttention

        return BlockedAttention.apply(q, k, v, segments, scale, window, torch.is_grad_enabled())
    if backend == "cudnn" and window is None and q.shape[-1] <= _CUDNN_HEAD_SIZE and _cudnn_pays(segments):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return _square(q, k, v, segments, scale)
    if backend == "torch":
        return _masked(q, k, v, segments, scale) if window is None else _windowed(q, k, v, segments, scale, window)
    return _flash(q, k, v, segments, scale, window)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """One sequence, tokens first. Causal when there is no mask."""
    q, k, v = (x.unsqueeze(0).transpose(1, 2) for x in (q, k, v))
    output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return output.transpose(1, 2).squeeze(0)


def _masked(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    outputs = []
    for spans in segments.spans:
        queries = q[spans[-1]]
        keys, values = (torch.cat([x[span] for span in spans]) for x in (k, v))
        shared = len(keys) - len(queries)
        mask = q.new_ones(len(queries), len(keys), dtype=torch.bool).tril(shared) if shared else None
        outputs.append(_attend(queries, keys, values, mask, scale))
    return torch.cat(outputs)


def _windowed(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int) -> Tensor:
    """Take the queries a block at a time, so that time and memory grow with the window and not with the length."""
    outputs = []
    for spans in segments.spans:
        keys, values = (torch.cat([x[span] for span in spans]) for x in (k, v))
        stop = sum(span.stop - span.start for span in spans[:-1])
        for queries in q[spans[-1]].split(max(window, _LEAST_WINDOW_BLOCK)):
            start, stop = stop, stop + len(queries)
            first = max(start + 1 - window, 0)
            mask = q.new_ones(len(queries), stop - first, dtype=torch.bool)
            mask = mask.tril(start - first).triu(start - first + 1 - window)
            outputs.append(_attend(queries, keys[first:stop], values[first:stop], mask, scale))
    return torch.cat(outputs)


def _flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None) -> Tensor:
    """One call. Its causal mask ends at the last key, so a prefix copied in front of a segment's keys is seen whole."""
    if (index := segments.key_index) is not None:
        # Unlike index_select's, embedding's backward pass sums the copies in fp32, and in a fixed order.
        k, v = (F.embedding(index, x.flatten(1)).unflatten(1, x.shape[1:]) for x in (k, v))
    longest = max(segments.query_lengths), max(segments.key_lengths)
    sliding = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    attend = torch.ops.aten._flash_attention_forward
    return attend(q, k, v, *segments.offsets, *longest, 0.0, True, False, scale=scale, **sliding)[0]


def _padded(length: int) -> int:
    """cuDNN builds a plan for each new length, so there are only a few in every doubling."""
    return round_up_coarsely(length, 512)


def _cudnn_pays(segments: Segments) -> bool:
    flash = sum(n**2 - (n - own) ** 2 for n, own in zip(segments.key_lengths, segments.query_lengths, strict=True))
    return sum(_CUDNN_PAIR_COST * _padded(keys) ** 2 + _CUDNN_CALL_COST for keys in segments.key_lengths) < flash


def _square(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    """Each segment as an ordinary causal sequence of prefix, own tokens and padding.

    For a few long segments only. Torch's variable-length cuDNN call is no use: it builds its plan every time.
    """
    # One split, because the backward pass of every slice would fill a whole pack with zeros.
    cuts = sorted({edge for spans in segments.spans for span in spans for edge in (span.start, span.stop)})
    place = {cut: number for number, cut in enumerate(cuts)}
    pieces = [x.split([stop - start for start, stop in pairwise(cuts)]) if len(cuts) > 2 else (x,) for x in (q, k, v)]
    outputs = []
    for spans, length, own in zip(segments.spans, segments.key_lengths, segments.query_lengths, strict=True):
        numbers = [number for span in spans for number in range(place[span.start], place[span.stop])]
        queries, keys, values = (_join([split[n] for n in numbers], _padded(length) - length) for split in pieces)
        output = _attend(queries, keys, values, None, scale)
        outputs.append(output if len(output) == own else output[length - own : length])
    return _join(outputs, 0)


def _join(pieces: list[Tensor], padding: int) -> Tensor:
    if padding:
        pieces = [*pieces, pieces[0].new_zeros(padding, *pieces[0].shape[1:])]
    return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces)
