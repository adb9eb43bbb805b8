"""What every reader yields: blocks of rows, in Arrow memory."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

BLOCK_ROWS = 8192
BLOCK_BYTES = 8 << 20

Row = dict[str, Any]


class BadRow(ValueError):
    """What is wrong with one row. Whoever catches it knows the file and the line."""


@dataclass(frozen=True)
class Block:
    numbers: Sequence[int]  # of each row's line, or its place in a table, from 1
    rows: pa.Array  # structs from a table; JSON from a text file, where a column can hold anything

    @property
    def is_table(self) -> bool:
        return pa.types.is_struct(self.rows.type)


def json_blocks(rows: Iterable[tuple[int, bytes]]) -> Iterator[Block]:
    numbers, texts, size = [], [], 0
    for number, text in rows:
        numbers.append(number)
        texts.append(text)
        size += len(text)
        if len(texts) == BLOCK_ROWS or size >= BLOCK_BYTES:
            yield Block(numbers, pa.array(texts, pa.binary()))
            numbers, texts, size = [], [], 0
    if texts:
        yield Block(numbers, pa.array(texts, pa.binary()))


def table_blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
    """Join small batches. They are read small because a file does not say how large its rows are once unpacked."""
    first, held, rows, size = 1, [], 0, 0
    for batch in batches:
        held.append(batch)
        rows += len(batch)
        size += batch.nbytes
        if rows >= BLOCK_ROWS or size >= BLOCK_BYTES:
            yield Block(range(first, first + rows), pa.concat_batches(held).to_struct_array())
            first, held, rows, size = first + rows, [], 0, 0
    if rows:
        yield Block(range(first, first + rows), pa.concat_batches(held).to_struct_array())


def unpack(rows: pa.Array | pa.ChunkedArray) -> list[bytes | Row]:
    return rows.to_pylist(maps_as_pydicts="lossy") if pa.types.is_struct(rows.type) else rows.to_pylist()


def as_row(stored: bytes | Row) -> Row:
    row = parse_json(stored) if isinstance(stored, bytes) else stored
    if not isinstance(row, dict):
        raise BadRow(f"a row must be a JSON object, and this is {preview(row)}")
    return row


def _integer(digits: str) -> int | str:
    """APPS has integers that are longer than Python converts."""
    return digits if 0 < sys.get_int_max_str_digits() < len(digits) else int(digits)


JSON_DECODER = json.JSONDecoder(parse_int=_integer, strict=False)


def parse_json(text: str | bytes) -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except ValueError:
        pass  # The slower parser allows more, and explains better.
    try:
        value = JSON_DECODER.decode(text.decode() if isinstance(text, bytes) else text)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})") from error
    except UnicodeEncodeError as error:
        raise BadRow("a \\u escape holds half of a surrogate pair, which is not a character") from error
    except RecursionError as error:
        raise BadRow("the JSON is nested too deeply") from error
    return value


def column_name(header: str) -> str:
    """`Final Answer`, `final-answer` and `finalAnswer` are all `final_answer`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", header.strip("\ufeff").strip())
    return re.sub(r"[\s_-]+", "_", words).lower()


def preview(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
