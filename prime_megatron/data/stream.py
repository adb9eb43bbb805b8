"""An endless, stateless order of prompts: a position always gives the same one, so a cursor is all that resumes."""

import functools
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from jinja2 import TemplateError

from prime_megatron.config.data import DataConfig
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.layouts import Messages, Problem
from prime_megatron.data.mix import Mix
from prime_megatron.data.prompt import Prompt
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.errors import UserError

MODELS_TEMPLATE = "The model's chat template"
MAX_TEMPLATE_BYTES = 1 << 20
_COUNTED_ROWS = 2000
_SAMPLED_ROWS = 500
_LONGEST_TOKEN_CHARACTERS = 256


class PromptStream:
    def __init__(
        self, dataset: Dataset, tokenizer: Tokenizer, config: DataConfig, seed: int | None, mix: Mix | None = None
    ) -> None:
        """With no `seed`, or data.shuffle off, every epoch has the files' order."""
        self._dataset, self._tokenizer, self._config = dataset, tokenizer, config
        self._mix, self._any_held_out = mix, bool(dataset.held_out.any())
        if mix:
            mix.check_some_are_left(dataset.held_out)
        self._seed = seed if config.shuffle else None

    def __len__(self) -> int:
        return len(self._dataset)

    def at(self, position: int) -> Prompt | None:
        """None if the prompt there is over-long or held out."""
        index = self._index(position)
        return None if self._dataset.held_out[index] else self._prompt(index)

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
        """So many prompts of the first epoch, with their positions: from each source its share, and at least one."""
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
        """(over-long rows, rows looked at): all rows of a small set, and a sample of a large one."""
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
        return [overlong_note(overlong, seen, rows, self._config)] if overlong else []

    def _prompt(self, index: int) -> Prompt | None:
        problem, extra_info = self._dataset.problem(index)
        text, limit = render(problem, self._tokenizer, self._config), self._config.max_prompt_length
        if len(text) > limit * _LONGEST_TOKEN_CHARACTERS:
            return None
        ids = self._tokenizer.encode_prompt(text)
        if len(ids) > limit:
            return None
        if not ids:
            raise UserError(f"{self._dataset.place(index)}: the chat template and tokenizer give no tokens for it.")
        assert problem.data_source is not None
        return Prompt(
            ids, text, problem.question, problem.data_source, problem.ground_truth, problem.ability, extra_info, index
        )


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
    """A raw math problem as the policy sees it."""
    return render(Problem(question), tokenizer, config)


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
    if config.system_prompt is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": config.system_prompt}, *messages]
    return messages


def render(problem: Problem, tokenizer: Tokenizer, config: DataConfig) -> str:
    messages = messages_for(problem, config)
    if not chat_template(tokenizer, config):
        text = "\n\n".join(message["content"] for message in messages)
        return (config.prompt_template or "{prompt}\n").replace("{prompt}", text)
    return render_chat(messages, tokenizer, config)


def chat_template(tokenizer: Tokenizer, config: DataConfig) -> str | dict[str, str] | None:
    """The one in use, or a model's several."""
    own = _read_template(config.chat_template_file) if config.chat_template_file else None
    return own or tokenizer.hf.chat_template if config.chat_template and not config.prompt_template else None


def render_chat(messages: Messages, tokenizer: Tokenizer, config: DataConfig, to_continue: bool = True) -> str:
    template = _read_template(config.chat_template_file) if config.chat_template_file else None
    try:
        return tokenizer.hf.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=to_continue,
            **config.template_options,
        )
    except TemplateError as error:
        roles = ", ".join(message["role"] for message in messages)
        raise UserError(
            f"{config.chat_template_file or MODELS_TEMPLATE} refuses a prompt with the roles {roles}: {error}"
        ) from error


@functools.cache
def _read_template(path: Path) -> str:
    try:
        if not 0 < path.expanduser().stat().st_size <= MAX_TEMPLATE_BYTES:
            raise UserError(f"data.chat_template_file: {path} is empty, or over {MAX_TEMPLATE_BYTES:,} bytes")
        return path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"data.chat_template_file: cannot read {path} as UTF-8 text: {error}") from error
