"""A group's tokens in arrays, and how they get from the rank that generated them to all others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.distributed as dist

from prime_megatron.data.transcript import Transcript
from prime_megatron.distributed.world import gather, host_group
from prime_megatron.rollout.engines.interface import Response, Turns
from prime_megatron.rollout.experts import Growth, collect_experts


@dataclass(frozen=True)
class ResponseArrays:
    """A group's responses so far, one after another in flat arrays, which take far less memory than lists."""

    ids: np.ndarray
    log_probs: np.ndarray
    truncated: list[bool]
    finished: list[bool]
    lengths_after: dict[int, list[int]]
    """The responses' lengths after each version of the policy. A version's number is the step that starts with it."""
    experts: np.ndarray | None = None
    """[tokens, layers * experts per token], as a `Response` has them, on rank 0. Elsewhere [tokens, 0]."""
    turns: list[Turns] | None = None
    """Where each response stands with its environment. None if no environment has had a part in them."""

    @property
    def lengths(self) -> list[int]:
        return self.lengths_after[max(self.lengths_after)]

    @property
    def versions(self) -> np.ndarray:
        """The version of the policy that generated each token."""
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

    def turn_rewards(self) -> np.ndarray:
        """Return each of the environment's rewards on the last token of its turn, and 0 elsewhere: [tokens]."""
        rewards, starts = np.zeros(len(self.ids), np.float32), accumulate(self.lengths, initial=0)
        for start, transcript, turns in zip(starts, self.transcripts(), self.turns or (), strict=False):
            for number, reward in turns.rewards:
                rewards[start + transcript.turn_end(number) - 1] = reward
        return rewards

    def transcripts(self) -> list[Transcript]:
        rows, turns = np.split(self.ids, np.cumsum(self.lengths)[:-1]), self.turns or [Turns()] * len(self.lengths)
        return [Transcript(ids, each.replies, each.environment_seed) for ids, each in zip(rows, turns, strict=True)]


def share_tokens(
    own: Mapping[int, Sequence[Response]], version: int, earlier: Mapping[int, ResponseArrays] | None = None
) -> dict[int, ResponseArrays]:
    """Give every rank all ranks' groups. `version` generated what they have beyond their `earlier` tokens."""
    earlier = earlier or {}
    shapes = {at: [(len(each.token_ids), each.truncated, each.finished, each.turns) for each in own[at]] for at in own}
    widths = [len(each.experts) // len(each.token_ids) for group in own.values() for each in group if each.token_ids]
    widths += [each.experts.shape[1] for each in earlier.values() if each.experts is not None]
    shares = gather((shapes, max(widths, default=0)))
    groups = [(rank, key, shape) for rank, (share, _) in enumerate(shares) for key, shape in share.items()]
    sizes = [sum(length for length, *_ in shape) for _, _, shape in groups]
    both, shared, growths = np.zeros((2, sum(sizes)), dtype=np.int32), {}, {}
    for (rank, key, shape), (start, end) in zip(groups, pairwise(accumulate(sizes, initial=0)), strict=True):
        lengths, truncated, finished, turns = map(list, zip(*shape, strict=True))
        ids, log_probs = both[0, start:end], both[1, start:end].view(np.float32)
        if before := earlier.get(key):
            lengths_after = before.lengths_after | {version: lengths}
            growths[key] = Growth(rank, before.lengths, lengths, before.experts)
        else:
            lengths_after = {version: lengths}
            growths[key] = Growth(rank, [0] * len(lengths), lengths, None)
        states = turns if any(each != Turns() for each in turns) else None
        shared[key] = ResponseArrays(ids, log_probs, truncated, finished, lengths_after, None, states)
        if key in own:
            ids[:] = np.concatenate([response.token_ids for response in own[key]])
            log_probs[:] = np.concatenate([response.log_probs for response in own[key]])
    # In place, so a rank holds the tokens once. One rank wrote each entry, and a sum of integers keeps every bit.
    if both.size:
        dist.all_reduce(torch.from_numpy(both), group=host_group())
    if width := max(width for _, width in shares):
        experts = collect_experts(own, growths, width)
        return {key: replace(tokens, experts=experts[key]) for key, tokens in shared.items()}
    return shared
