"""Demonstrations as tokens: what `sft` trains on, and what `data --sft` shows."""

from typing import NamedTuple

from prime_megatron.data.demonstrations import Demonstrations
from prime_megatron.data.stream import overlong_note, permutation, render, unseen_notes
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.transcript import Transcript
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig
from prime_megatron.settings.rollout import RolloutConfig
from prime_megatron.support.text import printable

_CHECKED_SHAPES = 500
_MEASURED_ROWS = 500
_MOST_CUT_BY_DEFAULT = 0.1


class Example(NamedTuple):
    """One row's prompt and response, as tokens."""

    prompt: list[int]
    response: Transcript
    """The response's tokens. If they were cut at `data.max_response_length`, they have no end token."""
    response_length: int
    """The number of the response's tokens before any cut."""

    @property
    def truncated(self) -> bool:
        return self.response_length > len(self.response.token_ids)


class Lengths(NamedTuple):
    """How a sample of the rows fits the limits."""

    rows: int
    measured: int
    overlong: int
    truncated: int
    longest_response: int

    def estimate(self, count: int) -> int:
        return round(count / self.measured * self.rows)

    def notes(self, data: DataConfig) -> list[str]:
        notes = [overlong_note(self.overlong, self.measured, self.rows, data)] if self.overlong else []
        if self.truncated:
            notes.append(
                f"Responses longer than data.max_response_length ({data.max_response_length:,} tokens) are cut: "
                f"{'about ' if self.measured < self.rows else ''}{self.estimate(self.truncated):,} of {self.rows:,}. "
                f"The longest of {self.measured:,} has {self.longest_response:,} tokens."
            )
        return notes

    def refuse_cutting_by_default(self, data: DataConfig) -> None:
        """Refuse to cut many responses at a limit that nobody set, which would teach the model never to finish."""
        if "max_response_length" not in data.model_fields_set and self.truncated > _MOST_CUT_BY_DEFAULT * self.measured:
            raise UserError(
                f"{self.notes(data)[-1]} The model would learn not to finish. Set data.max_response_length: high "
                "enough for them, or to the length at which you want them cut."
            )


class ExampleEncoder:
    """Turns the rows of `Demonstrations` into tokens, and checks beforehand how they fare."""

    def __init__(self, tokenizer: Tokenizer, data: DataConfig, rollout: RolloutConfig) -> None:
        if not tokenizer.stop_ids:
            raise UserError("The model in model.path has no end-of-sequence token, so it cannot learn to stop")
        self._tokenizer, self._data, self._format = tokenizer, data, TurnFormat(tokenizer, data, rollout)
        self._end_token = min(tokenizer.stop_ids, key=lambda token: (token != tokenizer.hf.eos_token_id, token))

    def encode(self, rows: Demonstrations, index: int) -> Example:
        """Encode a row as a rollout would have: its prompt as rendered, and then each turn and reply by itself."""
        problem, response = rows[index]
        messages = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
        try:
            prompt = render(problem, self._tokenizer, self._data)
            whole = self._format.transcript(messages, self._end_token, prompt, problem.ability == "code")
        except UserError as error:
            raise UserError(f"{rows.place(index)}: {error}") from error
        cut = whole.cut(self._data.max_response_length)
        return Example(self._tokenizer.encode_prompt(prompt), cut, len(whole.token_ids))

    def fits(self, example: Example) -> bool:
        return len(example.prompt) <= self._data.max_prompt_length

    def measure(self, rows: Demonstrations) -> Lengths:
        sample = [self.encode(rows, int(index)) for index in permutation(len(rows), 0, 0)[:_MEASURED_ROWS]]
        used = list(filter(self.fits, sample))
        longest = max((example.response_length for example in used), default=0)
        return Lengths(len(rows), len(sample), len(sample) - len(used), sum(each.truncated for each in used), longest)

    def check(self, rows: Demonstrations) -> list[str]:
        """Try a row of each shape, so that a refusal comes before training. Returns warnings on what is left out."""
        firsts: dict[str, int] = {}
        for index in rows.one_of_each_shape()[:_CHECKED_SHAPES]:
            self._format.writer.omissions.clear()
            self.encode(rows, index)
            for note in [*unseen_notes(rows[index][0], self._tokenizer, self._data), *self._format.writer.omissions]:
                firsts.setdefault(note, index)
        return [printable(f"{note} The first: {rows.place(index)}.") for note, index in firsts.items()]
