"""An endless, stateless order of prompts: a position always gives the same one, so a cursor is all that resumes."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from prime_megatron.data.chat.messages import Messages
from prime_megatron.data.chat.prefill import fitted
from prime_megatron.data.chat.template import chat_template, render_chat, unwritten_parts, with_tools
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.layouts import Problem
from prime_megatron.data.mix import Mix
from prime_megatron.data.prompt import Prompt
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.data.values import preview
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig
from prime_megatron.support.text import printable

_COUNTED_ROWS = 2000
_SAMPLED_ROWS = 500
_LONGEST_TOKEN_CHARACTERS = 256


class PromptStream:
    def __init__(
        self, dataset: Dataset, tokenizer: Tokenizer, config: DataConfig, seed: int | None, mix: Mix | None = None
    ) -> None:
        """Order a dataset's prompts. With no `seed`, or with `data.shuffle` off, every epoch has the files' order."""
        self._dataset, self._tokenizer, self._config = dataset, tokenizer, config
        self._mix, self._any_held_out = mix, bool(dataset.held_out.any())
        if mix:
            mix.check_some_are_left(dataset.held_out)
        self._seed = seed if config.shuffle else None

    def __len__(self) -> int:
        return len(self._dataset)

    def at(self, position: int) -> Prompt | None:
        """Return the prompt at a position, or None if it is over-long or held out."""
        return self.of_row(self._index(position))

    def of_row(self, row: int) -> Prompt | None:
        """Return a row's prompt, or None if there is no such row, or it is over-long or held out."""
        return self._prompt(row) if 0 <= row < len(self) and not self._dataset.held_out[row] else None

    def with_question(self, prompt: Prompt, question: str, max_tokens: int | None = None) -> Prompt:
        """Render a prompt's row again with another question. Its instruction, tools and other messages stay.

        `max_tokens` is the room that the model's context has for a prompt. `data.max_prompt_length` does not apply.
        """
        if not isinstance(question, str) or not question.strip():
            raise UserError(f"Each of `questions` must be a text that is not empty, and one is {preview(question)}")
        problem, _ = self._dataset.problem(prompt.row)
        text = render(_asking(problem, question), self._tokenizer, self._config)
        ids = self._tokenizer.encode_prompt(text)
        if max_tokens is not None and len(ids) > max_tokens:
            raise UserError(
                f"With the question {preview(question)}, the prompt of {self._dataset.place(prompt.row)} has "
                f"{len(ids):,} tokens. The model's context has room for {max_tokens:,} before the responses."
            )
        return replace(prompt, token_ids=ids, text=text, question=question)

    def is_held_out(self, position: int) -> bool:
        return self._any_held_out and bool(self._dataset.held_out[self._index(position)])

    def _index(self, position: int) -> int:
        if self._mix:
            return self._mix.row(position, self._seed)
        epoch, index = divmod(position, len(self))
        if self._seed is not None:
            index = int(permutation(len(self), self._seed % 2**32, (self._seed >> 32) % 2**32, epoch)[index])
        return index

    def sample(self, count: int | None) -> list[tuple[int, Prompt]]:
        """Return `count` prompts of the first epoch, with their positions. Each source gives its share, or one."""
        positions: Sequence[int] = range(len(self))
        if count and count < len(self) and len(self._dataset.rows_by_source) > 1:
            sources = self._dataset.source_numbers()[[self._index(position) for position in positions]]
            progress = np.empty(len(self))  # through its own source
            for source in np.unique(sources):
                own = np.flatnonzero(sources == source).tolist()
                progress[own] = (1 + np.arange(len(own))) / len(own)
                progress[next((position for position in own if self.at(position)), own[0])] = 0
            positions = np.argsort(progress, kind="stable").tolist()
        return list(islice(((position, prompt) for position in positions if (prompt := self.at(position))), count))

    def count_overlong(self) -> tuple[int, int]:
        """Return the numbers of over-long rows and of rows looked at: all of a small set, a sample of a large one."""
        rows = self._rows_to_check()
        return sum(self._prompt(index) is None for index in rows), len(rows)

    def _rows_to_check(self) -> list[int]:
        rows = np.flatnonzero(~self._dataset.held_out)
        if len(rows) > _COUNTED_ROWS:
            rows = np.random.default_rng(0).choice(rows, _SAMPLED_ROWS, replace=False)
        return sorted(rows.tolist())

    def notes(self) -> list[str]:
        (overlong, seen), rows = self.count_overlong(), int((~self._dataset.held_out).sum())
        limit = f"data.max_prompt_length ({self._config.max_prompt_length:,} tokens)"
        if overlong == seen:
            which = f"All {seen:,}" if seen == rows else f"All {seen:,} sampled"
            first = render(self._dataset.problem(0)[0], self._tokenizer, self._config)
            tokens = len(self._tokenizer.encode_prompt(first[: 1 << 20]))
            raise UserError(f"{which} prompts are longer than {limit}. {self._dataset.place(0)} has {tokens:,} tokens.")
        return [*([overlong_note(overlong, seen, rows, self._config)] if overlong else []), *self.unseen_notes()]

    def unseen_notes(self) -> list[str]:
        """Say which parts of the prompts the chat template leaves out, going by a sample of the rows."""
        rows = self._rows_to_check()
        kinds: dict[object, tuple[int, Problem]] = {}
        for index in rows[:: 1 + len(rows) // _SAMPLED_ROWS]:
            problem, _ = self._dataset.problem(index)
            roles = frozenset((each["role"], "tool_calls" in each) for each in messages_for(problem, self._config))
            kinds.setdefault((roles, bool(problem.tools)), (index, problem))
        firsts: dict[str, int] = {}
        for index, problem in kinds.values():
            for note in unseen_notes(problem, self._tokenizer, self._config):
                firsts.setdefault(note, index)
        return [printable(f"{note} For example: {self._dataset.place(index)}.") for note, index in firsts.items()]

    def _prompt(self, index: int) -> Prompt | None:
        problem, extra_info = self._dataset.problem(index)
        asked, prefill = _prompt_and_prefill(problem, self._tokenizer, self._config)
        text, limit = asked + prefill, self._config.max_prompt_length
        if len(text) > limit * _LONGEST_TOKEN_CHARACTERS:
            return None
        ids = self._tokenizer.encode_prompt(text)
        if len(ids) > limit:
            return None
        if not ids:
            raise UserError(f"{self._dataset.place(index)}: the chat template and tokenizer give no tokens for it.")
        assert problem.data_source is not None
        row = problem.data_source, problem.ground_truth, problem.ability, extra_info, index
        return Prompt(ids, text, problem.question, *row, prefill)


def overlong_note(overlong: int, seen: int, rows: int, config: DataConfig) -> str:
    count = f"{overlong:,} of {rows:,}"
    if seen < rows:
        count = f"about {round(overlong / seen * rows):,} of {rows:,}, estimated from a sample of {seen}"
    return f"Prompts longer than data.max_prompt_length ({config.max_prompt_length:,} tokens) are skipped: {count}."


@functools.lru_cache(4)
def permutation(rows: int, *seed: int) -> np.ndarray:
    # RandomState's output is frozen across NumPy versions, so a resumed run keeps its order. Generator's is not.
    return np.random.RandomState(seed).permutation(rows)


def render_question(question: str, tokenizer: Tokenizer, config: DataConfig) -> str:
    """Render a raw math problem as the policy sees it."""
    return render(Problem(question), tokenizer, config)


def _asking(problem: Problem, question: str) -> Problem:
    """Put another question in the place of a problem's own: in a conversation, into the user's last message."""
    if problem.messages is None:
        return problem._replace(question=question)
    messages = list(problem.messages)
    last = max(at for at, message in enumerate(messages) if message["role"] == "user")
    messages[last] = messages[last] | {"content": messages[last]["content"].replace(problem.question, question, 1)}
    return problem._replace(question=question, messages=messages)


def messages_for(problem: Problem, config: DataConfig) -> Messages:
    messages = problem.messages
    if messages is None:
        instruction = config.code_instruction if problem.ability == "code" else config.math_instruction
        text = "\n\n".join(filter(None, [problem.question, problem.interface]))
        if "{question}" in instruction:
            text = instruction.replace("{question}", text)
        elif instruction and instruction not in text:
            text = f"{text}\n\n{instruction}"
        messages = [{"role": "user", "content": text}]
    system = problem.system or config.system_prompt
    if system is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return messages


def render(problem: Problem, tokenizer: Tokenizer, config: DataConfig) -> str:
    """Return a problem's prompt as the policy sees it, with the start of the answer if its row has one."""
    return "".join(_prompt_and_prefill(problem, tokenizer, config))


def _prompt_and_prefill(problem: Problem, tokenizer: Tokenizer, config: DataConfig) -> tuple[str, str]:
    text = _render_messages(problem, tokenizer, config)
    return text, fitted(problem.prefill, text)


def _render_messages(problem: Problem, tokenizer: Tokenizer, config: DataConfig) -> str:
    messages = messages_for(problem, config)
    if not chat_template(tokenizer, config):
        text = "\n\n".join(message["content"] for message in messages)
        return (config.prompt_template or "{prompt}\n").replace("{prompt}", text)
    return render_chat(messages, tokenizer, with_tools(config, problem.tools))


def unseen_notes(problem: Problem, tokenizer: Tokenizer, config: DataConfig) -> list[str]:
    """Say which parts of a row's prompt the model does not get to see."""
    parts = unwritten_parts(messages_for(problem, config), bool(problem.tools), tokenizer, config)
    why = "the chat template leaves them out" if chat_template(tokenizer, config) else "no chat template is in use"
    return [f"The model does not see a row's {part}, since {why}." for part in parts]
