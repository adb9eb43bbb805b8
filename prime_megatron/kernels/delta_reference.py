"""The convolution and the gated delta rule over independent sequences, in plain torch and in float32.

The delta rule goes a chunk of tokens at a time. Within a chunk, each token's correction to the state depends linearly
on the earlier ones, so one triangular solve finds them all. Only the state passes from chunk to chunk.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.kernels.segments import Segments
from prime_megatron.kernels.sizes import DELTA_CHUNK_TOKENS, round_up
from prime_megatron.kernels.transfer import to_device

_UNIT_LENGTH_EPS = 1e-6


def convolve(x: Tensor, weight: Tensor, sequences: Segments) -> Tensor:
    """Convolve x [T, channels], with zeros laid before each sequence, and apply SiLU."""
    lengths, gap = sequences.query_lengths, x.new_zeros(weight.shape[1] - 1, x.shape[1])
    spaced = torch.cat([piece for sequence in x.split(list(lengths)) for piece in (gap, sequence)]).float()
    rows, taps = len(spaced) - len(gap), weight.float().T.contiguous()
    total = spaced[:rows] * taps[0]
    for shift in range(1, len(taps)):
        total = total.addcmul(spaced[shift : shift + rows], taps[shift])
    pieces = total.split([size for length in lengths for size in (length, len(gap))][:-1])
    return F.silu(torch.cat(pieces[::2])).to(x.dtype)


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    sequences: Segments,
    initial: Tensor | None,
    with_final: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return the outputs, and if asked the final states. States are float32 [sequences, value heads, K, V]."""
    plan, dtype, (heads, value_size), key_size = _plan_chunks(sequences), v.dtype, v.shape[1:], k.shape[2]
    q, k = (_unit_length(x.float()).repeat_interleave(heads // x.shape[1], 1) for x in (q, k))
    # [chunks, heads, tokens, size]. The padding is all 0, so it leaves the state alone.
    q, k, v, log_decay, beta = (
        torch.cat([x, torch.zeros_like(x[:1])])
        .index_select(0, plan.tokens)
        .unflatten(0, (-1, plan.size))
        .transpose(1, 2)
        for x in (q * key_size**-0.5, k, v.float(), log_decay.float()[..., None], beta.float()[..., None])
    )
    total = log_decay.cumsum(2)
    later = total.new_ones(plan.size, plan.size, dtype=torch.bool).triu(1)
    between, since_start = (total - total.mT).masked_fill(later, -torch.inf).exp(), total.exp()
    overlaps = (beta * k) @ k.mT * between
    solved = torch.linalg.solve_triangular(
        overlaps, beta * torch.cat([v, k * since_start], -1), upper=False, unitriangular=True
    )
    chunks = (
        *solved.split([value_size, key_size], -1),
        q * since_start,
        q @ k.mT * between,
        (k * (total[:, :, -1:] - total).exp()).mT,
        since_start[:, :, -1:],
    )
    state = q.new_zeros(plan.running[0], heads, key_size, value_size) if initial is None else initial[plan.by_length]
    outputs, ended = [], []
    for values, erasers, queries, scores, keys, decay in zip(*(x.split(plan.running) for x in chunks), strict=True):
        if len(values) < len(state):
            state, done = state.split([len(values), len(state) - len(values)])
            ended.append(done)
        corrections = values - erasers @ state
        outputs.append(queries @ state + scores @ corrections)
        state = decay * state + keys @ corrections
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, plan.places).to(dtype)
    return output, torch.cat([state, *reversed(ended)])[plan.by_length.argsort()] if with_final else None


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _UNIT_LENGTH_EPS).rsqrt()


@dataclass(frozen=True)
class _ChunkPlan:
    """The chunks lie step after step: every sequence's first, then every second, with longer sequences in front."""

    size: int
    by_length: Tensor
    running: list[int]
    """For each step, how many sequences still have a chunk."""
    tokens: Tensor
    """For each place in a chunk, its token, or T for padding."""
    places: Tensor
    """For each token, its place."""


@lru_cache(maxsize=3)  # every layer asks for the same ones
def _plan_chunks(sequences: Segments) -> _ChunkPlan:
    lengths, device = torch.tensor(sequences.query_lengths), sequences.device
    *starts, count = accumulate(sequences.query_lengths, initial=0)
    longest = max(sequences.query_lengths)
    size, by_length = min(DELTA_CHUNK_TOKENS, round_up(longest, 8)), lengths.argsort(descending=True, stable=True)
    positions = torch.arange(round_up(longest, size)).view(-1, 1, size)
    inside = positions < lengths[by_length, None]  # [steps, sequences, size]
    tokens = (torch.tensor(starts)[by_length, None] + positions).where(inside, count)[inside[..., 0]].flatten()
    on_device = [to_device(x, device) for x in (by_length, tokens, tokens.argsort()[:count])]
    return _ChunkPlan(size, on_device[0], inside[..., 0].sum(1).tolist(), *on_device[1:])
