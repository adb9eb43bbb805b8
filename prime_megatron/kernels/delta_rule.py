"""The two steps of a Gated DeltaNet layer that mix tokens: a short causal convolution, and the gated delta rule.

Both carry a state along a sequence. In a pack, a segment starts from an empty state, or from a copy of the state at the
end of its prefix. A backend only handles independent sequences, and this file arranges the pack into those.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from itertools import accumulate
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.kernels.segments import Segments
from prime_megatron.kernels.transfer import to_device


def causal_convolution(x: Tensor, weight: Tensor, segments: Segments, *, backend: str) -> Tensor:
    """Convolve each channel of x [T, channels] with its row of weight [channels, width], and apply SiLU."""
    if not segments.has_prefixes:
        return _backend(backend).convolve(x, weight, segments)
    extended, tokens, own = _with_context(segments, weight.shape[1] - 1)
    return _rows(_backend(backend).convolve(_rows(x, tokens), weight, extended), own)


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, segments: Segments, *, backend: str
) -> Tensor:
    """Run the recurrence S = aS + bk(v - aS'k)', with a = exp(log_decay) and b = beta, and return S'q / sqrt(K).

    q and k are [T, key heads, K], and are first scaled to unit length. v and the result are [T, value heads, V].
    log_decay (in float32) and beta are [T, value heads]. Consecutive value heads share a key head.
    """
    scan, inputs = _backend(backend).scan, (q, k, v, log_decay, beta)
    if not segments.has_prefixes:
        return scan(*inputs, segments, None, False)[0]
    waves, pack_order = _waves(segments)
    outputs = []
    states: Tensor | None = None
    for wave in waves:
        initial = None if states is None else _rows(states, wave.parents)
        output, states = scan(*(_rows(x, wave.tokens) for x in inputs), wave.sequences, initial, wave is not waves[-1])
        outputs.append(output)
    return _rows(torch.cat(outputs), pack_order)


def scan_sequence(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Run `gated_delta_rule` in torch on one sequence, and advance its float32 state [value heads, K, V]."""
    sequence = Segments.build([len(q)], [(0, 0)], q.device)
    output, states = _backend("torch").scan(q, k, v, log_decay, beta, sequence, state[None], True)
    return output, states[0]


@cache
def _backend(name: str) -> ModuleType:
    return import_module(".delta_reference" if name == "torch" else f".{name}.delta_rule", __package__)


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """Gather rows. Unlike index_select's, embedding's backward pass sums the copies in fp32, and in a fixed order."""
    return F.embedding(index, x.flatten(1)).unflatten(1, x.shape[1:])


def _independent(lengths: list[int], device: torch.device) -> Segments:
    return Segments.build(lengths, [(0, 0)] * len(lengths), device)


@lru_cache(maxsize=1)  # every layer asks for the same one
def _with_context(segments: Segments, context: int) -> tuple[Segments, Tensor, Tensor]:
    """Put the last tokens of its prefix before each segment. Returns the sequences, their tokens, and the own rows."""
    pieces = [
        seen[-(own + context) :] for seen, own in zip(segments.visible_tokens, segments.query_lengths, strict=True)
    ]
    lengths, device = [len(piece) for piece in pieces], segments.device
    own = [torch.arange(stop - n, stop) for stop, n in zip(accumulate(lengths), segments.query_lengths, strict=True)]
    return _independent(lengths, device), to_device(torch.cat(pieces), device), to_device(torch.cat(own), device)


@dataclass(frozen=True)
class _Wave:
    """The segments that have the same number of prefixes before them, and so can run side by side."""

    sequences: Segments
    tokens: Tensor
    parents: Tensor
    """For each segment, the number of its prefix among the segments of the previous wave."""


@lru_cache(maxsize=1)
def _waves(segments: Segments) -> tuple[list[_Wave], Tensor]:
    """Return the waves in order, and the place of each of the pack's tokens among theirs."""
    starts, device = list(accumulate(segments.query_lengths, initial=0)), segments.device
    waves, order = [], []
    previous: dict[int, int] = {}
    for depth in range(1, max(map(len, segments.spans)) + 1):
        members = [number for number, spans in enumerate(segments.spans) if len(spans) == depth]
        parents = []
        for at, length in (segments.prefixes[number] for number in members if depth > 1):
            parent = bisect_right(starts, at) - 1
            if (at, length) != (starts[parent], segments.query_lengths[parent]):
                raise ValueError("the delta rule can only continue a whole segment of a pack")
            parents.append(previous[parent])
        order.append(torch.cat([torch.arange(starts[number], starts[number + 1]) for number in members]))
        sequences = _independent([segments.query_lengths[number] for number in members], device)
        waves.append(_Wave(sequences, to_device(order[-1], device), to_device(torch.tensor(parents).long(), device)))
        previous = {number: place for place, number in enumerate(members)}
    return waves, to_device(torch.cat(order).argsort(), device)
