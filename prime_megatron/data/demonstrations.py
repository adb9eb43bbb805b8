"""Prompts with a response to imitate, for `sft`."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from prime_megatron.data import earlier_fingerprints
from prime_megatron.data.chat.messages import Messages, as_list, is_trained, read_messages
from prime_megatron.data.chat.thinking import CLOSE
from prime_megatron.data.checking import answer_sum, left_out_notes, question_key, text_key
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.held_out import held_out_names, held_out_note, is_among
from prime_megatron.data.layouts import CONVERSATIONS, Problem, column_value, known_columns, layout_finder
from prime_megatron.data.rows import Row, as_row, unpack
from prime_megatron.data.sources import Source, find_sources
from prime_megatron.data.store import locate, stored_table
from prime_megatron.data.values import BadRow, preview
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig
from prime_megatron.support.text import printable

_RESPONSES = ("response", "completion")
_OTHER_RESPONSES = ("solution", "output")
_FACTS = pa.schema(
    {
        "key": pa.uint64(),  # a hash of the row's text, and 0 if the row is bad
        "question_key": pa.uint64(),
        "answer_sum": pa.uint32(),
        "shape": pa.uint64(),  # a hash of what it asks of a chat template
        "left_out": pa.string(),
    }
)


class NoResponse(BadRow):
    pass


class Demonstrations:
    """The rows that `sft` reads. All are checked at first, and a row is parsed again when it is asked for."""

    def __init__(self, files: Sequence[str], config: DataConfig) -> None:
        self._config, self._find_layout, self._sources = config, layout_finder(config.columns), find_sources(files)
        options = f"responses {config.columns!r} {config.drop_bad_rows}"
        self._tables = [stored_table(source, options, self._checked_batches(source)) for source in self._sources]
        self._starts = np.cumsum([0, *map(len, self._tables)])
        keys = self._fact("key")
        self._kept = np.flatnonzero(keys)
        self.dropped = {"bad": len(keys) - len(self._kept), "duplicate": 0}
        if config.drop_duplicates:
            self._kept = self._kept[np.sort(np.unique(keys[self._kept], return_index=True)[1])]
            self.dropped["duplicate"] = len(keys) - self.dropped["bad"] - len(self._kept)
        if not len(self._kept):
            raise UserError(f"No rows are left of {self._sources[0].name}.") from NoResponse()
        self.fingerprint = hashlib.sha256(keys[self._kept].tobytes()).hexdigest()[:16]
        self.held_out = np.zeros(len(self._kept), dtype=bool)
        """For each row, whether training skips it. It keeps its place, so `val_files` do not change the order."""

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> tuple[Problem, str | Messages]:
        """Return a row's prompt, and its response: text, or messages that begin and end with one to train on."""
        part, offset = locate(self._starts, self._kept[index])
        return self._read(self._tables[part].row(offset), self._tables[part].is_table)

    def place(self, index: int) -> str:
        """Return a row's file and line."""
        part, offset = locate(self._starts, self._kept[index])
        return self._sources[part].place(self._tables[part].cell("number", offset), self._tables[part].is_table)

    def one_of_each_shape(self) -> list[int]:
        """Return the first row of each kind that a chat template might treat differently."""
        return sorted(np.unique(self._fact("shape")[self._kept], return_index=True)[1].tolist())

    def hold_out(self) -> None:
        """Mark the rows that training must skip."""
        self.held_out = self.also_in_validation()

    def also_in_validation(self) -> np.ndarray:
        """Return, for each row, whether its question is held out. A validation file need not have responses."""
        parts = []
        for name in held_out_names(self._config):
            held_out = if_they_have_responses([name], self._config)
            if isinstance(held_out, str):
                parts.append(Dataset.load([name], self._config).questions_and_answers())
            else:
                parts.append(held_out.questions_and_answers())
        if not parts:
            return np.zeros(len(self), dtype=bool)
        return is_among(*self.questions_and_answers(), [np.concatenate(each) for each in zip(*parts, strict=True)])

    def questions_and_answers(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a hash of all that the user says in each row, and one of its ground truth."""
        return self._fact("question_key")[self._kept], self._fact("answer_sum")[self._kept]

    def notes(self) -> list[str]:
        """Return lines for the start of a run."""
        counts = ", ".join(f"{count:,} {why}" for why, count in self.dropped.items() if count)
        notes = [f"Rows left out: {counts}."] if counts else []
        notes += left_out_notes(self._tables, self._kept, self.place)
        if self.held_out.any():
            first = self.place(int(self.held_out.argmax()))
            notes.append(f"{held_out_note(int(self.held_out.sum()), len(self))} The first: {first}.")
        return [printable(note) for note in notes]

    def earlier_fingerprints(self) -> list[str]:
        places = (locate(self._starts, int(position)) for position in np.flatnonzero(self._fact("key")))
        return earlier_fingerprints.of_demonstrations((self._tables[part].row(at) for part, at in places), self._config)

    def _fact(self, name: str) -> np.ndarray:
        return np.concatenate([table.numbers(name) for table in self._tables])

    def _checked_batches(self, source: Source) -> Iterator[pa.RecordBatch]:
        for block in source.read({*known_columns(self._config.columns), *_RESPONSES}):
            facts: list[tuple[Any, ...]] = []
            for number, stored in zip(block.numbers, unpack(block.rows), strict=True):
                try:
                    facts.append(_facts(*self._read(as_row(stored), block.is_table)))
                except BadRow as fault:
                    if not self._config.drop_bad_rows:
                        raise UserError(f"{source.place(number, block.is_table)}: {fault}.") from fault
                    facts.append((0, 0, 0, 0, None))
            columns = [pa.array(each, field.type) for each, field in zip(zip(*facts, strict=True), _FACTS, strict=True)]
            numbers = pa.array(block.numbers, pa.int64())
            yield pa.record_batch([*columns, numbers, block.rows], [*_FACTS.names, "number", "row"])

    def _read(self, row: Row, from_table: bool) -> tuple[Problem, str | Messages]:
        layout, named = self._find_layout(tuple(row)), self._config.columns.response
        asked = layout.asked(row)
        if isinstance(asked, list):
            asked = read_messages(asked, from_table)
        ends_with_reply = isinstance(asked, list) and bool(asked) and asked[-1]["role"] == "assistant"

        response = _first_value(row, [named] if named else _RESPONSES)
        turns: Messages = []
        if response is None and not named:
            turns = asked if ends_with_reply else _conversation(row, from_table)
            response = None if turns else _first_value(row, _OTHER_RESPONSES)
        is_whole = bool(turns)
        if response is not None:
            turns = [*(asked if layout.is_alpaca and asked else []), *_as_messages(response, row, from_table)]
            is_whole = bool(turns) and turns[0]["role"] in ("system", "user")
        if not any(message["role"] == "assistant" for message in turns):
            raise NoResponse(
                f"no response among the columns {', '.join(list(row)[:30])}. It needs a column "
                f"`{named or 'response'}`, messages from the assistant, or data.columns.response"
            )

        before, turns = _split_at_first_trained(turns, is_whole)
        if is_whole:
            asked = before
        elif isinstance(asked, list):
            asked = [*(asked[:-1] if ends_with_reply else asked), *before]
        elif before:
            asked = [{"role": "user", "content": asked}, *before]
        is_plain = len(turns) == 1 and turns[0].keys() == {"role", "content"}
        return layout.read(row, asked), turns[0]["content"] if is_plain else turns


def _split_at_first_trained(messages: Messages, is_whole: bool) -> tuple[Messages, Messages]:
    """Return the messages before the first that is trained on, and those from there to the last that is.

    In a whole conversation, a greeting before the user's first message is part of the prompt.
    """
    roles = [message["role"] for message in messages]
    first = roles.index("user") if is_whole and "user" in roles else 0
    trained = [at for at in range(first, len(messages)) if is_trained(messages[at])]
    if not trained:
        raise BadRow("there is nothing to learn: no reply of the assistant's has a weight other than 0")
    turns = [
        each | {"content": each["content"].replace("\r\n", "\n")} for each in messages[trained[0] : trained[-1] + 1]
    ]
    if not any(each["content"].strip() or each.keys() & {"tool_calls", "reasoning_content"} for each in turns):
        raise BadRow(f"the response must be text, and is {preview(turns[0]['content'])}")
    return messages[: trained[0]], turns


def if_they_have_responses(files: Sequence[str], config: DataConfig) -> Demonstrations | str:
    """Load validation files, or say why they give no held-out loss."""
    try:
        return Demonstrations(files, config)
    except UserError as error:
        if not isinstance(error.__cause__, NoResponse):
            raise
        return str(error)


def _first_value(row: Row, names: Sequence[str]) -> Any:
    return next((value for name in names if (value := column_value(row, name)) is not None), None)


def _conversation(row: Row, from_table: bool) -> Messages:
    """Return the messages in a conversation's column, unless they end with a question that `solution` answers."""
    value = as_list(_first_value(row, CONVERSATIONS))
    messages = read_messages(value, from_table) if isinstance(value, list) else []
    is_prompt = messages and messages[-1]["role"] != "assistant" and _first_value(row, _OTHER_RESPONSES) is not None
    return [] if is_prompt else messages


def _as_messages(response: Any, row: Row, from_table: bool) -> Messages:
    response = as_list(response)
    if isinstance(response, dict) and response.keys() & {"role", "from"}:
        response = [response]
    if isinstance(response, list) and all(isinstance(each, dict) for each in response):
        return read_messages(response, from_table)
    if not isinstance(response, str) and type(response) is not int:
        raise BadRow(f"the response must be text, and is {preview(response)}")
    thought = column_value(row, "reasoning_content")
    return read_messages([{"role": "assistant", "content": str(response), "reasoning_content": thought}])


def _facts(problem: Problem, response: str | Messages) -> tuple[Any, ...]:
    turns = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
    messages = [*(problem.messages or [{"role": "user", "content": problem.question}]), *turns]
    key = text_key(f"{problem.preamble}{problem.messages or problem.question}\x1e{response}") or 1
    shape = text_key(repr((bool(problem.system), bool(problem.tools), _shape(messages))))
    left_out = ", ".join(problem.left_out) or None
    return key, question_key(problem.question, messages), answer_sum(problem.ground_truth), shape, left_out


def _shape(messages: Messages) -> list[str]:
    """Return the kinds of message that follow one another, however often they do."""
    kinds = []
    for message in messages:
        names = [call["function"]["name"] == "python" for call in message.get("tool_calls", [])]
        thinks = "reasoning_content" in message or CLOSE in message["content"]
        kinds.append((message["role"], thinks, min(len(names), 2), all(names), bool(names and message["content"])))
    return sorted(set(map(repr, pairwise(kinds))))
