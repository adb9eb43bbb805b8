"""Demonstrations as tokens: what `sft` trains on, and what `data --sft` shows."""

from typing import NamedTuple

from prime_megatron.config.data import DataConfig
from prime_megatron.config.rollout import RolloutConfig
from prime_megatron.data.demonstrations import Demonstrations
from prime_megatron.data.stream import render, unseen_notes
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.transcript import Transcript
from prime_megatron.data.turn_format import TurnFormat
from prime_megatron.errors import UserError
from prime_megatron.support.text import printable

_CHECKED_SHAPES = 500


class Example(NamedTuple):
    prompt: list[int]
    response: Transcript
    """Cut at `data.max_response_length`, and then without an end token."""
    truncated: bool


class ExampleEncoder:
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
            whole = self._format.transcript(messages, self._end_token, prompt)
        except UserError as error:
            raise UserError(f"{rows.place(index)}: {error}") from error
        limit = self._data.max_response_length
        return Example(self._tokenizer.encode_prompt(prompt), whole.cut(limit), len(whole.token_ids) > limit)

    def fits(self, example: Example) -> bool:
        return len(example.prompt) <= self._data.max_prompt_length

    def check(self, rows: Demonstrations) -> list[str]:
        """Try a row of each shape, so that a refusal comes before training. Returns warnings on what is left out."""
        firsts: dict[str, int] = {}
        for index in rows.one_of_each_shape()[:_CHECKED_SHAPES]:
            self._format.writer.omissions.clear()
            self.encode(rows, index)
            for note in [*unseen_notes(rows[index][0], self._tokenizer, self._data), *self._format.writer.omissions]:
                firsts.setdefault(note, index)
        return [printable(f"{note} The first: {rows.place(index)}.") for note, index in firsts.items()]
