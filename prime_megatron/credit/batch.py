"""A step's responses as a source of credit sees them. Each field is computed when it is first read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from prime_megatron.data.batch import Batch
from prime_megatron.data.prompt import Prompt
from prime_megatron.data.steps import Steps, transcript_steps
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.errors import UserError


@dataclass(frozen=True)
class BatchReader:
    """What a `CreditBatch` needs from the run, to compute its fields."""

    tokenizer: Tokenizer
    with_question: Callable[[Prompt, str], Prompt]
    """Renders a prompt again, with another question in it."""
    log_probs: Callable[[], Tensor]
    """The policy's before its update, [tokens]."""
    entropy: Callable[[], Tensor]
    max_response_length: int
    beat: Callable[[], None]
    """Tells the job's supervisor that this rank is making progress."""


class CreditBatch:
    """Whole groups of `n` consecutive rows, on the host. A tensor is [rows] or [rows, tokens], and 0 on padding.

    Its tokens are the model's own. The models also read an environment's replies, which get no credit.
    """

    def __init__(self, ragged: Batch, reader: BatchReader) -> None:
        self.ragged, self._reader, self.n = ragged, reader, ragged.n
        self.max_response_length, self.beat = reader.max_response_length, reader.beat
        self._is_in_update = self.has_read_turn_rewards = False

    @contextmanager
    def in_update(self) -> Iterator[None]:
        """Mark the time in which a model trains on this batch, and its loss is called."""
        self.require_no_update()
        self._is_in_update = True
        try:
            yield
        finally:
            self._is_in_update = False

    def require_no_update(self) -> None:
        """Refuse a pass from within a loss: only some ranks call a loss, and they would wait for the others."""
        if self._is_in_update:
            raise UserError("A loss cannot run a model. Compute that tensor before `update`, and use `rows.take` on it")

    def pad(self, values: Tensor) -> Tensor:
        """Lay [tokens] out as [rows, tokens]."""
        return self.ragged.pad(values)

    def under(self, questions: Sequence[str]) -> Batch:
        """Return the same responses after other questions, one for each row."""
        if isinstance(questions, str) or len(questions) != len(self._prompts):
            raise UserError(f"`questions` must be a list with a text for each of the {len(self._prompts)} rows")
        pairs = list(zip(self._prompts, questions, strict=True))
        firsts = pairs[:: self.n]
        is_by_group = all(question == firsts[row // self.n][1] for row, question in enumerate(questions))
        prompts = [self._reader.with_question(*pair) for pair in (firsts if is_by_group else pairs)]
        n = self.n if is_by_group else 1
        return replace(self.ragged, prompts=prompts, n=n, old_log_probs=None, ref_log_probs=None)

    @cached_property
    def mask(self) -> Tensor:
        return self.ragged.mask.clone()

    @cached_property
    def tokens(self) -> Tensor:
        return self.pad(self.ragged.tokens.long())

    @cached_property
    def log_probs(self) -> Tensor:
        """The policy's log-probs before this step's update, at the sampling temperature."""
        return self.pad(self.flat_log_probs)

    @property
    def flat_log_probs(self) -> Tensor:
        """`log_probs` without padding, [tokens]."""
        return self._reader.log_probs()

    @cached_property
    def entropy(self) -> Tensor:
        """The entropy of the distribution from which the policy drew each token, before this step's update."""
        return self.pad(self._reader.entropy())

    @cached_property
    def step_ends(self) -> Tensor:
        """True on the last token of each reasoning step."""
        return self.pad(self.ragged.marks([steps.ends for steps in self.steps]))

    @cached_property
    def separators(self) -> Tensor:
        """True on the tokens that only separate steps, except for a response's last token."""
        separators = self.ragged.marks([steps.separators for steps in self.steps])
        separators[self.ragged.last_tokens] = False
        return self.pad(separators)

    @cached_property
    def turn_ends(self) -> Tensor:
        """True on the last token of each of the model's turns."""
        ends = []
        for row in range(len(self._prompts)):
            lengths = torch.tensor([len(turn) for _, turn in self.ragged.transcript(row).turns() if len(turn)])
            ends.append((lengths.cumsum(0) - 1).tolist())
        return self.pad(self.ragged.marks(ends))

    @cached_property
    def turn_rewards(self) -> Tensor:
        """The rewards that the environment's `step` gave, each on the last token of its turn."""
        self.has_read_turn_rewards = True
        rewards = self.ragged.turn_rewards
        return torch.zeros(self.ragged.mask.shape) if rewards is None else self.pad(rewards)

    @cached_property
    def observations(self) -> list[list[str]]:
        """For each row, what the model read last before each turn: the prompt, and then the environment's replies.

        A reply has the words that the chat template puts around it.
        """
        observations = []
        for row, prompt in enumerate(self._prompts):
            _, *replies = (reply for reply, _ in self.ragged.transcript(row).turns())
            observations.append([prompt.text, *map(self._reader.tokenizer.decode_all, replies)])
        return observations

    @cached_property
    def acc(self) -> Tensor:
        if self.ragged.acc.isnan().any():
            raise UserError('batch.acc was read, but a grade has no `acc`. Return {"score": ..., "acc": ...}')
        return self.ragged.acc.clone()

    @cached_property
    def scores(self) -> Tensor:
        """The rewards, with the length penalty."""
        return self.ragged.scores + self.ragged.penalties

    @cached_property
    def questions(self) -> list[str]:
        return [prompt.question for prompt in self._prompts]

    @cached_property
    def responses(self) -> list[str]:
        """The responses' text, with an environment's replies."""
        transcripts = map(self.ragged.transcript, range(len(self._prompts)))
        return [self._reader.tokenizer.decode(list(map(int, transcript.token_ids))) for transcript in transcripts]

    @cached_property
    def ground_truths(self) -> list[Any]:
        return [prompt.ground_truth for prompt in self._prompts]

    @cached_property
    def extra_info(self) -> list[dict[str, Any]]:
        return [dict(prompt.extra_info) for prompt in self._prompts]

    @cached_property
    def steps(self) -> list[Steps]:
        transcripts = map(self.ragged.transcript, range(len(self._prompts)))
        return [transcript_steps(transcript, self._reader.tokenizer) for transcript in transcripts]

    @cached_property
    def _prompts(self) -> list[Prompt]:
        """One for each row."""
        return [prompt for prompt in self.ragged.prompts for _ in range(self.n)]
