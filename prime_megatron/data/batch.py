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
    """Return the mask, [rows, longest row], that is true on the real tokens of rows with these lengths."""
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
    """Each response's accuracy, or NaN if the reward function gave none. A run that needs it refuses a NaN."""
    scores: PerRow
    """Each response's reward, without the length penalty."""
    penalties: PerRow
    """Each response's length penalty, which is 0 or less."""
    tokens: PerToken
    rollout_log_probs: PerToken
    ages: PerToken
    """How many steps old the weights are that generated each token."""
    old_log_probs: PerToken | None = None
    ref_log_probs: PerToken | None = None
    experts: PerToken | None = None
    """The experts that the engine chose, [tokens, layers * experts per token]. Ranks but the first have [tokens, 0]."""
    transcripts: list[Transcript] | None = None
    """Each row's tokens with the environment's replies. None if there is no reply in the batch."""
    out_of_bounds: PerRow | None = None
    """Whether the row's group only fills up the step, with an accuracy outside the filter's bounds."""
    failed: PerRow | None = None
    """Whether the row's grading or its environment failed, so that its score is only the lowest of its group."""
    turn_rewards: PerToken | None = None
    """The environment's rewards, each on the last token of its turn. None if it gave none in this batch."""

    def without_replies(self, transcripts: list[Transcript]) -> "Batch":
        """Return this batch, whose rows are these transcripts, with only the model's own tokens."""
        own = torch.from_numpy(np.concatenate([each.is_own for each in transcripts]))
        per_token = {name: values[own] for name, values, by_row in self._tensors() if not by_row}
        lengths = torch.tensor([int(each.is_own.sum()) for each in transcripts])
        return replace(self, lengths=lengths, transcripts=transcripts, **per_token)  # type: ignore[arg-type]

    def transcript(self, row: int) -> Transcript:
        if self.transcripts:
            return self.transcripts[row]
        return Transcript(self.tokens[self.offsets[row] : self.offsets[row + 1]].numpy())

    def _tensors(self) -> Iterator[tuple[str, Tensor, bool]]:
        """Yield each tensor field's name and value, and whether it has an entry for each row rather than each token."""
        for each in fields(self):
            if isinstance(value := getattr(self, each.name), Tensor):
                yield each.name, value, each.type in (PerRow, PerRow | None)

    @cached_property
    def offsets(self) -> Tensor:
        """Where each row starts among the tokens, and where the last one ends: [rows + 1]."""
        return torch.cat([self.lengths.new_zeros(1), self.lengths.cumsum(0)])

    @property
    def last_tokens(self) -> Tensor:
        return self.offsets[1:] - 1

    @cached_property
    def mask(self) -> Tensor:
        """True on real tokens, [rows, longest row]. Pad a few groups at a time: see `padded_parts`."""
        return row_mask(self.lengths)

    def pad(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.mask.shape).masked_scatter_(self.mask, values)

    def rows(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.split(self.lengths.tolist())

    def row_sums(self, values: Tensor) -> Tensor:
        return torch.stack([row.sum() for row in self.rows(values)])

    def marks(self, positions: Sequence[Sequence[int]]) -> Tensor:
        """Return a mask, [tokens], that is true at the given positions of each row."""
        marks = torch.zeros(len(self.tokens), dtype=torch.bool)
        marks[[start + at for start, row in zip(self.offsets.tolist(), positions, strict=False) for at in row]] = True
        return marks

    def parts(self, groups: int | None) -> Iterator[tuple["Batch", slice, slice]]:
        """Split the batch into parts of so many groups, or None for one. Yields each with its rows and tokens here."""
        groups = groups or len(self.prompts)
        for start in range(0, len(self.prompts), groups):
            prompts = self.prompts[start : start + groups]
            rows = slice(start * self.n, (start + len(prompts)) * self.n)
            tokens = slice(int(self.offsets[rows.start]), int(self.offsets[rows.stop]))
            cut = {name: values[rows if by_row else tokens] for name, values, by_row in self._tensors()}
            transcripts = self.transcripts and self.transcripts[rows]
            yield replace(self, prompts=prompts, transcripts=transcripts, **cut), rows, tokens  # type: ignore[arg-type]

    def padded_parts(self) -> Iterator[tuple["Batch", slice, slice]]:
        """Split the batch as `parts` does, into parts that are small enough to pad."""
        return self.parts(max(1, PADDED_TOKENS_AT_A_TIME // (self.n * int(self.lengths.max()))))


@dataclass(frozen=True)
class StepRewards:
    steps: list[Steps]
    unscored: int
    """How many steps are too long for the PRM's context. `mask` is false for them."""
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
