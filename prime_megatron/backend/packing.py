"""Lays sequences out in packs, without padding. Only this file knows where a token lies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, takewhile

import torch
from torch import Tensor

from prime_megatron.backend.balance import PackRow, count_tokens, plan_packs
from prime_megatron.data.transcript import Transcript
from prime_megatron.kernels.sizes import round_up

# On a GPU, sharing costs a copy of every layer's keys and values.
MIN_SHARE_SAVED = 0.03
# TransformerEngine cannot tell the memory layout of one token, and attention kernels take segments of one for decoding.
MIN_LONGEST_SEGMENT = 2


@dataclass(frozen=True)
class Sequences:
    """Rows of a prompt and a body. A pass gives one output for each position read, row after row."""

    prompts: list[list[int]]
    prompt_of: list[int]
    bodies: list[Tensor]
    reads: list[Tensor] | None = None
    """Positions within each body; -1 is the prompt's last token. None: all of them, from -1 on."""
    experts: list[Tensor] | None = None
    """To replay, for each body: [tokens, layers * experts per token], as `Routing` takes them. Read on rank 0 only."""
    left_out: frozenset[int] = frozenset()
    """Rows that the pass does not run. Their outputs are 0."""

    @classmethod
    def of_transcripts(cls, prompts: list[list[int]], prompt_of: list[int], rows: list[Transcript]) -> "Sequences":
        """To predict the model's own tokens. The last predicts nothing, and is not fed in."""
        bodies = [torch.as_tensor(row.token_ids[:-1], dtype=torch.long) for row in rows]
        return cls(prompts, prompt_of, bodies, [torch.from_numpy(row.is_own.nonzero()[0] - 1) for row in rows])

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
    """For each segment, the start and length of the one that it continues: a prompt, or the prompts' shared prefix."""
    read_at: Tensor
    """The tokens whose hidden states give outputs."""
    slots: Tensor
    """Where those outputs belong among all outputs."""
    rows: list[int]
    read_counts: list[int]
    in_bodies: Tensor
    """Where the rows' bodies lie, token by token."""


@dataclass(frozen=True)
class Packer:
    ranks: int
    rank: int
    multiple: int
    """Sequence and context parallelism split a pack evenly, so a few filler tokens may follow the last row."""
    share_prompts: bool
    attention_break_even: float
    even_out: Callable[[int], int] = lambda count: count
    """From this rank's number of packs to the number that it has to run."""

    def pack(self, sequences: Sequences, budget: Budget) -> tuple[int, Iterator[Pack]]:
        """How many packs this rank has, and the packs. With no rows it gets an empty one, to join the collectives."""
        rows = [
            PackRow(index, prompt if self.share_prompts else index, len(sequences.prompts[prompt]), len(body))
            for index, (prompt, body) in enumerate(zip(sequences.prompt_of, sequences.bodies, strict=True))
            if index not in sequences.left_out
        ]
        if budget.rows:
            plan = [rows[at : at + budget.rows] for at in range(0, len(rows), budget.rows)][self.rank :: self.ranks]
        else:
            plan = plan_packs(rows, self.ranks, self.rank, budget.max_tokens, self.attention_break_even)
        plan += [[]] * (self.even_out(max(len(plan), 1)) - len(plan))
        return len(plan), (self._lay_out(sequences, rows) for rows in plan)

    def _lay_out(self, sequences: Sequences, rows: list[PackRow]) -> Pack:
        nothing = torch.empty(0, dtype=torch.long)
        tokens, positions, read_at, slots, in_bodies = [], [], [nothing], [nothing], [nothing]
        lengths: list[int] = []
        prefixes: list[tuple[int, int]] = []
        end = 0

        def add(ids: Tensor | list[int], position: int, prefix: tuple[int, int] | None) -> tuple[int, int]:
            """As a segment that continues `prefix`, or with None as more of the last one. Returns where it lies."""
            nonlocal end
            tokens.append(torch.as_tensor(ids, dtype=torch.long))
            positions.append(torch.arange(position, position + len(ids)))
            if prefix is not None:
                lengths.append(0)
                prefixes.append(prefix)
            lengths[-1] += len(ids)
            end += len(ids)
            return end - len(ids), len(ids)

        groups = [[row.index for row in group] for _, group in groupby(rows, lambda row: row.prompt)]
        prompts = [sequences.prompts[sequences.prompt_of[group[0]]] for group in groups]
        common = _shared_prefix(prompts, count_tokens(rows)) if self.share_prompts else []
        shared = add(common, 0, (0, 0))
        for group, prompt in zip(groups, prompts, strict=True):
            prefix = add(prompt[len(common) :], len(common), shared)
            last_of_prompt = torch.tensor([end - 1])
            for index in group:
                start, _ = add(sequences.bodies[index], len(prompt), prefix if len(group) > 1 else None)
                in_bodies.append(torch.arange(start, end))
                if sequences.reads is None:
                    read_at += [last_of_prompt, in_bodies[-1]]
                else:
                    read_at.append((start + sequences.reads[index]).where(sequences.reads[index] >= 0, last_of_prompt))
                slots.append(torch.arange(*sequences.output_offsets[index : index + 2]))
        least_filler = 0 if max(lengths) >= MIN_LONGEST_SEGMENT else MIN_LONGEST_SEGMENT
        add([0] * (round_up(end + least_filler, self.multiple) - end), 0, (0, 0))
        return Pack(
            token_ids=torch.cat(tokens),
            positions=torch.cat(positions),
            segment_lengths=[length for length in lengths if length],
            prefixes=[prefix for prefix, length in zip(prefixes, lengths, strict=True) if length],
            read_at=torch.cat(read_at),
            slots=torch.cat(slots),
            rows=[row.index for row in rows],
            read_counts=[len(own) for own in slots[1:]],
            in_bodies=torch.cat(in_bodies),
        )


def _shared_prefix(prompts: list[list[int]], pack_tokens: int) -> list[int]:
    """What all prompts start with, such as a system prompt, if that is worth sharing. Each keeps a token of its own."""
    if len(prompts) < 2:
        return []
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    common = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    return common if len(common) * (len(prompts) - 1) >= MIN_SHARE_SAVED * pack_tokens else []
