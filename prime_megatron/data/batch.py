"""A step's responses: ragged for training, padded at the public functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from prime_megatron.data.prompt import Prompt
from prime_megatron.data.steps import Steps
from prime_megatron.data.transcript import Transcript

PADDED_TOKENS_AT_A_TIME = 1 << 20


def row_mask(lengths: Tensor) -> Tensor:
    """[rows, longest row]"""
    return torch.arange(int(lengths.max())) < lengths[:, None]


# A field of a batch has a value for each row, or one for each token, row after row.
PerRow = Annotated[Tensor, "rows"]
PerToken = Annotated[Tensor, "tokens"]


@dataclass(frozen=True)
class Batch:
    """The kept groups, the same on every rank and on the host. A group is one prompt's `n` consecutive rows.

    Its tokens are the model's own. An environment's replies are only in `transcripts`, which the models read, so no
    loss, reward or weight can fall on them.
    """

    prompts: list[Prompt]
    n: int
    lengths: PerRow
    truncated: PerRow
    acc: PerRow
    """NaN where the reward function gave none. A run that reads it refuses such grades."""
    scores: PerRow
    """What the reward function gave."""
    penalties: PerRow
    """For length; 0 or less."""
    tokens: PerToken
    rollout_log_probs: PerToken
    ages: PerToken
    """Steps since the weights that generated the token."""
    old_log_probs: PerToken | None = None
    ref_log_probs: PerToken | None = None
    experts: PerToken | None = None
    """[tokens, layers * experts per token]: what the engine chose. Rank 0 alone holds them; elsewhere [tokens, 0]."""
    transcripts: list[Transcript] | None = None
    """For each row. None if there is no reply in the batch."""
    out_of_bounds: PerRow | None = None
    """Whether the row's group only fills up the step, with an accuracy outside the filter's bounds."""

    def without_replies(self, transcripts: list[Transcript]) -> "Batch":
        """From a batch whose rows are these transcripts."""
        own = torch.from_numpy(np.concatenate([each.is_own for each in transcripts]))
        per_token = {name: values[own] for name, values, by_row in self._tensors() if not by_row}
        lengths = torch.tensor([int(each.is_own.sum()) for each in transcripts])
        return replace(self, lengths=lengths, transcripts=transcripts, **per_token)  # type: ignore[arg-type]

    def transcript(self, row: int) -> Transcript:
        if self.transcripts:
            return self.transcripts[row]
        return Transcript(self.tokens[self.offsets[row] : self.offsets[row + 1]].numpy())

    def _tensors(self) -> Iterator[tuple[str, Tensor, bool]]:
        """Each with whether it has a value for each row."""
        for each in fields(self):
            if isinstance(value := getattr(self, each.name), Tensor):
                yield each.name, value, each.type in (PerRow, PerRow | None)

    @cached_property
    def offsets(self) -> Tensor:
        """[rows + 1]: where each row starts among the tokens."""
        return torch.cat([self.lengths.new_zeros(1), self.lengths.cumsum(0)])

    @property
    def last_tokens(self) -> Tensor:
        return self.offsets[1:] - 1

    @cached_property
    def mask(self) -> Tensor:
        """[rows, longest row]. Only for a few groups at a time: see `padded_parts`."""
        return row_mask(self.lengths)

    def pad(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.mask.shape).masked_scatter_(self.mask, values)

    def rows(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.split(self.lengths.tolist())

    def row_sums(self, values: Tensor) -> Tensor:
        return torch.stack([row.sum() for row in self.rows(values)])

    def marks(self, positions: Sequence[Sequence[int]]) -> Tensor:
        """[tokens]: true at the given positions of each row."""
        marks = torch.zeros(len(self.tokens), dtype=torch.bool)
        marks[[start + at for start, row in zip(self.offsets.tolist(), positions, strict=False) for at in row]] = True
        return marks

    def parts(self, groups: int | None) -> Iterator[tuple["Batch", slice, slice]]:
        """Consecutive parts of so many groups (None: one part), each with its rows and its tokens in this batch."""
        groups = groups or len(self.prompts)
        for start in range(0, len(self.prompts), groups):
            prompts = self.prompts[start : start + groups]
            rows = slice(start * self.n, (start + len(prompts)) * self.n)
            tokens = slice(int(self.offsets[rows.start]), int(self.offsets[rows.stop]))
            cut = {name: values[rows if by_row else tokens] for name, values, by_row in self._tensors()}
            transcripts = self.transcripts and self.transcripts[rows]
            yield replace(self, prompts=prompts, transcripts=transcripts, **cut), rows, tokens  # type: ignore[arg-type]

    def padded_parts(self) -> Iterator[tuple["Batch", slice, slice]]:
        """Parts that are small enough to pad."""
        return self.parts(max(1, PADDED_TOKENS_AT_A_TIME // (self.n * int(self.lengths.max()))))


@dataclass(frozen=True)
class StepRewards:
    steps: list[Steps]
    unscored: int
    """Steps that are too long for the PRM's context. `mask` is false for them."""
    # [rows, most steps]
    mask: Tensor
    scores: Tensor
    weights: Tensor
    rewards: Tensor
    """The scores after credit assignment."""


@dataclass(frozen=True)
class ProcessRewards:
    per_token: PerToken | None = None
    steps: StepRewards | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    signal_share: float = 1.0
    """The factor by which `per_token` was shrunk, because the rest of it is rounding noise."""
