"""Lays sequences out in packs, without padding. Only this file knows where a token lies."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby

import torch
from torch import Tensor

from prime_megatron.backend.balance import Row, plan_packs


@dataclass(frozen=True)
class Sequences:
    """Rows of a prompt and a body. A pass gives one output for each position read, row after row."""

    prompts: list[list[int]]
    prompt_of: list[int]
    bodies: list[Tensor]
    reads: list[Tensor] | None = None
    """Positions within each body. None: the prompt's last token and the whole body, which predict a response."""

    @cached_property
    def output_offsets(self) -> list[int]:
        counts = [len(body) + 1 for body in self.bodies] if self.reads is None else map(len, self.reads)
        return list(accumulate(counts, initial=0))


@dataclass(frozen=True)
class Budget:
    """The size of a micro-batch: by tokens, unless a number of rows is given."""

    max_tokens: int
    rows: int | None = None


@dataclass(frozen=True)
class Pack:
    token_ids: Tensor
    positions: Tensor
    segment_lengths: list[int]
    prefixes: list[tuple[int, int]]
    """For each segment, the start and length of the shared prompt that it continues."""
    read_at: Tensor
    """The tokens whose hidden states give outputs."""
    slots: Tensor
    """Where those outputs belong among all outputs."""
    rows: list[int]
    read_counts: list[int]


@dataclass(frozen=True)
class Packer:
    ranks: int
    rank: int
    multiple: int
    """Sequence parallelism splits a pack evenly, so a few filler tokens may follow the last row."""
    share_prompts: bool
    attention_break_even: float

    def pack(self, sequences: Sequences, budget: Budget) -> tuple[int, Iterator[Pack]]:
        """How many packs this rank has, and the packs. With no rows it gets an empty one, to join the collectives."""
        rows = [
            Row(index, prompt if self.share_prompts else index, len(sequences.prompts[prompt]), len(body))
            for index, (prompt, body) in enumerate(zip(sequences.prompt_of, sequences.bodies, strict=True))
        ]
        if budget.rows:
            plan = [rows[at : at + budget.rows] for at in range(0, len(rows), budget.rows)][self.rank :: self.ranks]
        else:
            plan = plan_packs(rows, self.ranks, self.rank, budget.max_tokens, self.attention_break_even)
        plan = plan or [[]]
        return len(plan), (self._lay_out(sequences, rows) for rows in plan)

    def _lay_out(self, sequences: Sequences, rows: list[Row]) -> Pack:
        nothing = torch.empty(0, dtype=torch.long)
        tokens, positions, read_at, slots = [], [], [nothing], [nothing]
        lengths: list[int] = []
        prefixes: list[tuple[int, int]] = []
        end = 0
        for _, group in groupby(rows, lambda row: row.prompt):
            sharers = [row.index for row in group]
            prompt = sequences.prompts[sequences.prompt_of[sharers[0]]]
            tokens.append(torch.tensor(prompt, dtype=torch.long))
            positions.append(torch.arange(len(prompt)))
            lengths.append(len(prompt))
            prefixes.append((0, 0))
            prefix, end = (end, len(prompt)), end + len(prompt)
            last_of_prompt = torch.tensor([end - 1])
            for index in sharers:
                body = sequences.bodies[index]
                tokens.append(body.long())
                positions.append(torch.arange(len(prompt), len(prompt) + len(body)))
                if len(sharers) == 1:
                    lengths[-1] += len(body)
                else:
                    lengths.append(len(body))
                    prefixes.append(prefix)
                if sequences.reads is None:
                    read_at += [last_of_prompt, torch.arange(end, end + len(body))]
                else:
                    read_at.append(end + sequences.reads[index])
                slots.append(torch.arange(*sequences.output_offsets[index : index + 2]))
                end += len(body)
        if filler := -end % self.multiple if end else self.multiple:
            tokens.append(torch.zeros(filler, dtype=torch.long))
            positions.append(torch.arange(filler))
            lengths.append(filler)
            prefixes.append((0, 0))
        return Pack(
            token_ids=torch.cat(tokens),
            positions=torch.cat(positions),
            segment_lengths=[length for length in lengths if length],
            prefixes=[prefix for prefix, length in zip(prefixes, lengths, strict=True) if length],
            read_at=torch.cat(read_at),
            slots=torch.cat(slots),
            rows=[row.index for row in rows],
            read_counts=[len(own) for own in slots[1:]],
        )
