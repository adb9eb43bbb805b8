"""Prompts with a response to imitate, for `sft`."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prime_megatron.config.data import DataConfig
from prime_megatron.data.checking import text_key
from prime_megatron.data.layouts import Problem, known_columns, layout_finder, value_at
from prime_megatron.data.rows import Row, as_row, column_name, unpack
from prime_megatron.data.sources import Source, find_sources
from prime_megatron.data.store import locate, stored_table
from prime_megatron.data.values import BadRow, parse_json, preview
from prime_megatron.errors import UserError

_RESPONSES = ("response", "completion")
Turns = list[dict[str, Any]]
"""The messages that follow a prompt."""


class NoResponse(BadRow):
    pass


class Demonstrations:
    """Every row is checked at first, and becomes Python objects again when it is asked for."""

    def __init__(self, files: Sequence[str], config: DataConfig, all_turns: bool = False) -> None:
        """With `all_turns`, a conversation's prompt ends before the assistant's first message, and not its last."""
        self._all_turns = all_turns
        self._config, self._find_layout, sources = config, layout_finder(config.columns), find_sources(files)
        options = f"responses {config.columns!r} {config.drop_bad_rows}" + " all turns" * all_turns
        self._tables = [stored_table(source, options, self._checked_batches(source)) for source in sources]
        self._starts = np.cumsum([0, *map(len, self._tables)])
        keys = np.concatenate([table.numbers("key") for table in self._tables])
        self._kept = np.flatnonzero(keys)
        if config.drop_duplicates:
            self._kept = self._kept[np.sort(np.unique(keys[self._kept], return_index=True)[1])]
        if not len(self._kept):
            raise UserError(f"No rows are left of {sources[0].name}.")
        self.dropped = len(keys) - len(self._kept)
        self.fingerprint = hashlib.sha256(keys[self._kept].tobytes()).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> tuple[Problem, str | Turns]:
        part, offset = locate(self._starts, self._kept[index])
        return self._read(self._tables[part].row(offset))

    def _checked_batches(self, source: Source) -> Iterator[pa.RecordBatch]:
        """A row's key is a hash of its text, and 0 if it is left out."""
        for block in source.read({*known_columns(self._config.columns), *_RESPONSES}):
            keys = []
            for number, stored in zip(block.numbers, unpack(block.rows), strict=True):
                try:
                    problem, response = self._read(as_row(stored))
                    keys.append(text_key(f"{problem.messages or problem.question}\x1e{response}") or 1)
                except BadRow as fault:
                    if not self._config.drop_bad_rows:
                        raise UserError(f"{source.place(number, block.is_table)}: {fault}.") from fault
                    keys.append(0)
            yield pa.record_batch({"key": pa.array(keys, pa.uint64()), "row": block.rows})

    def _read(self, row: Row) -> tuple[Problem, str | Turns]:
        layout, headers = self._find_layout(tuple(row)), {column_name(header): header for header in row}
        asked, reply = value_at(row, layout.question), None
        if isinstance(asked, str) and asked.startswith(('[{"role"', '[{"content"')):  # messages in a CSV cell
            asked = parse_json(asked)
        if len(layout.question) == 1 and (reply := _last_reply(asked)) is not None:
            first = list(map(_role, asked)).index("assistant") if self._all_turns else len(asked) - 1
            row, reply = row | {layout.question[0]: asked[:first]}, asked[first:] if self._all_turns else reply

        def column(name: str) -> object:
            first, *keys = [name] if column_name(name) in headers else name.split(".")
            return value_at(row, (headers[column_name(first)], *keys)) if column_name(first) in headers else None

        named = self._config.columns.response
        found = [column(named)] if named else [*map(column, _RESPONSES), reply, column("solution")]
        response = next((each for each in found if each is not None), None)
        if response is None:
            raise NoResponse(
                f"no response among the columns {', '.join(list(row)[:30])}. It needs a column "
                f"`{named or 'response'}`, messages that end with the assistant's, or data.columns.response"
            )
        if self._all_turns and isinstance(response, list):
            return layout.read(row), _checked_turns(response)
        text = str(response) if type(response) is int else _last_reply(response) or response
        if not isinstance(text, str) or not text.strip():
            raise BadRow(f"the response must be text, and is {preview(response)}")
        return layout.read(row), text.replace("\r\n", "\n")


def _last_reply(messages: object) -> object:
    last = messages[-1] if isinstance(messages, list) and messages else None
    if not isinstance(last, dict) or last.get("role") != "assistant":
        return None
    return last.get("content") or "" if last.get("tool_calls") else last.get("content")


def _role(message: object) -> object:
    return message.get("role") if isinstance(message, dict) else None


def _checked_turns(messages: list[Any]) -> Turns:
    if not messages or _role(messages[0]) != "assistant" or _role(messages[-1]) != "assistant":
        raise BadRow("a response's messages must begin and end with the assistant's")
    turns = []
    for message in messages:
        calls = message.get("tool_calls") if _role(message) == "assistant" else None
        content = message.get("content") or "" if calls else message.get("content") if _role(message) else None
        if not isinstance(content, str) or not isinstance(_role(message), str):
            raise BadRow(f"a message needs `role` and `content` as text, and this is {preview(message)}")
        turns.append({"role": message["role"], "content": content.replace("\r\n", "\n")})
        if calls:
            turns[-1]["tool_calls"] = [_checked_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return turns


def _checked_call(call: Any) -> dict[str, Any]:
    """OpenAI's form has the arguments as JSON text, which a template would quote again."""
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or "arguments" not in function:
        raise BadRow(f"a tool call needs a `name` and `arguments`, and this is {preview(call)}")
    arguments = parse_json(text) if isinstance(text := function["arguments"], str) else text
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
