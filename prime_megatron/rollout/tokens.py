"""A group's tokens in arrays, and how they get from the rank that generated them to all others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.distributed as dist

from prime_megatron.data.transcript import Transcript
from prime_megatron.distributed.world import gather, host_group
from prime_megatron.rollout.engines.interface import Response, Turns


@dataclass(frozen=True)
class Tokens:
    """A group's responses so far, one after another."""

    ids: np.ndarray
    log_probs: np.ndarray
    truncated: list[bool]
    finished: list[bool]
    lengths_after: dict[int, list[int]]
    """The responses' lengths after each version of the policy. A version's number is the step that starts with it."""
    experts: np.ndarray | None = None
    """[tokens, layers * experts per token], as a `Response` has them."""
    turns: list[Turns] | None = None
    """None if no environment has had a part in them."""

    @property
    def lengths(self) -> list[int]:
        return self.lengths_after[max(self.lengths_after)]

    @property
    def versions(self) -> np.ndarray:
        """For each token."""
        counts = np.diff(list(self.lengths_after.values()), axis=0, prepend=0)  # [versions, responses]
        return np.tile(np.array(list(self.lengths_after), np.int32), len(self.lengths)).repeat(counts.T.flatten())

    def responses(self) -> list[Response]:
        spans = (slice(*span) for span in pairwise(accumulate(self.lengths, initial=0)))
        experts = np.empty(0) if self.experts is None else self.experts
        states = zip(self.truncated, self.finished, self.turns or [Turns()] * len(self.lengths), strict=True)
        return [
            Response(self.ids[at].tolist(), self.log_probs[at].tolist(), cut, finished, experts[at].tobytes(), turns)
            for at, (cut, finished, turns) in zip(spans, states, strict=True)
        ]

    def transcripts(self) -> list[Transcript]:
        rows, turns = np.split(self.ids, np.cumsum(self.lengths)[:-1]), self.turns or [Turns()] * len(self.lengths)
        return [Transcript(ids, each.replies) for ids, each in zip(rows, turns, strict=True)]


def share_tokens(own: Mapping[int, Sequence[Response]], version: int) -> dict[int, Tokens]:
    """Every rank's groups, on every rank, as if `version` had generated them whole."""
    shapes = {at: [(len(each.token_ids), each.truncated, each.finished, each.turns) for each in own[at]] for at in own}
    widths = [len(each.experts) // len(each.token_ids) for group in own.values() for each in group if each.token_ids]
    shares, widths = zip(*gather((shapes, max(widths, default=0))), strict=True)  # type: ignore[assignment]
    shapes = {key: shape for share in shares for key, shape in share.items()}
    sizes = [sum(length for length, *_ in shape) for shape in shapes.values()]
    both, shared = np.zeros((2, sum(sizes)), dtype=np.int32), {}
    experts = np.zeros((sum(sizes), max(widths)), dtype=np.uint8)
    for (key, shape), (start, end) in zip(shapes.items(), pairwise(accumulate(sizes, initial=0)), strict=True):
        lengths, truncated, finished, turns = map(list, zip(*shape, strict=True))
        ids, log_probs = both[0, start:end], both[1, start:end].view(np.float32)
        chosen, states = experts[start:end] if experts.size else None, turns if any(map(any, turns)) else None
        shared[key] = Tokens(ids, log_probs, truncated, finished, {version: lengths}, chosen, states)
        if key in own:
            ids[:] = np.concatenate([response.token_ids for response in own[key]])
            log_probs[:] = np.concatenate([response.log_probs for response in own[key]])
            experts[start:end].reshape(-1)[:] = np.frombuffer(b"".join(each.experts for each in own[key]), np.uint8)
    # In place, so a rank holds the tokens once. One rank wrote each entry, and a sum of integers keeps every bit.
    for array in (both, experts):
        if array.size:
            dist.all_reduce(torch.from_numpy(array), group=host_group())
    return shared
