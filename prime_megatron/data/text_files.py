"""Readers of JSONL, JSON, CSV and TSV. Each yields a row's line number and the row as JSON."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import IO, Any, TextIO

from pydantic_core import to_json

from prime_megatron.data.reprs import parse_repr
from prime_megatron.data.rows import column_name
from prime_megatron.data.values import JSON_DECODER, BadRow, parse_json, preview
from prime_megatron.errors import UserError

MAX_ROW_CHARACTERS = 512 << 20
_HEAD_CHARACTERS = 1 << 20
_TITLE_LINES = 50
_DELIMITERS = ",\t;|"
_START = re.compile(r"[^\s,\ufeff]")
# 1,250 is left alone, as a thousands separator is the likelier meaning in English-language data.
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+),(\d\d?|\d{4,})|-?0,\d+")
_ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "expected_answer", "gt", "target")
_RESPONSE_COLUMNS = ("response", "completion", "output", "solution", "input")

Rows = Iterator[tuple[int, bytes]]


def read_text(binary: IO[bytes], name: str, suffix: str, known_columns: Collection[str]) -> Rows:
    """Read a file in whichever of the formats it has. `known_columns` tell a table's header from a title above it."""
    start = binary.read(4)
    binary.seek(0)
    if start == b"PK\3\4":
        raise UserError(f"{name} is a spreadsheet or an archive. Save it as parquet, JSONL, JSON, CSV or TSV.")
    with io.TextIOWrapper(binary, json.detect_encoding(start)) as file:
        head = file.read(_HEAD_CHARACTERS).lstrip()
        file.seek(0)
        if "\0" in head[:16]:
            raise UserError(f"{name} is a binary file. Save it as parquet, JSONL, JSON, CSV or TSV.")
        if not head:
            return
        if suffix in (".csv", ".tsv") or (suffix not in (".json", ".jsonl", ".ndjson") and head[0] not in "[{"):
            yield from _table(file, name, known_columns)
        elif head[0] == "[" or re.match(r"\{[ \t]*\n", head):
            yield from _json_values(file.read(), name)
        else:
            for number, line in enumerate(_lines(file, name), 1):
                if line := line.strip().lstrip("\ufeff"):  # files joined with `cat` have marks in the middle
                    yield number, line.encode()


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(
                f"{name}, line {number}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
            )
        yield line


def _json_values(text: str, name: str) -> Rows:
    """Yield the elements of an array, or objects that follow each other over several lines each, as jq writes them."""
    at, line, in_array = 0, 1, False
    while start := _START.search(text, at):
        line += text.count("\n", at, start.start())
        at = start.start()
        if start[0] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        try:
            _, end = JSON_DECODER.raw_decode(text, at)
        except RecursionError as error:
            raise UserError(f"{name}, line {line}: the JSON is nested too deeply.") from error
        except json.JSONDecodeError as error:
            raise UserError(
                f"{name}, line {error.lineno}: not valid JSON ({error.msg.removesuffix(' at')})."
            ) from error
        yield line, text[at:end].encode()
        line += text.count("\n", at, end)
        at = end
    if in_array:
        line += text.count("\n", at)
        raise UserError(f"{name}, line {line}: the file ends before the array's closing bracket.")


def _table(file: TextIO, name: str, known_columns: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(file, name)
    top = list(itertools.islice(lines, _TITLE_LINES))
    skipped, delimiter = _find_header(top, name, known_columns)
    reader = csv.reader(
        itertools.chain(top[skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t"
    )
    line = skipped + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        names = [column_name(cell) for cell in header]
        if twice := [column for column in names if column in known_columns and names.count(column) > 1]:
            raise UserError(f"{name}, line {line}: two columns are named {twice[0]!r}.")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{name}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                    f"A cell that holds {delimiter!r} needs double quotes around it."
                )
            stripped = [cell.lstrip("\ufeff").strip() for cell in cells]
            # Tables joined with `cat` repeat the header, and one copied from a chat ends with its fence.
            if any(stripped) and stripped not in (header, ["```"]):
                if delimiter == ";":
                    _refuse_decimal_commas(names, stripped, f"{name}, line {line}")
                row = itertools.zip_longest(header, cells)
                yield line, to_json({key: _cell_value(key, cell) if cell else None for key, cell in row if key})
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: a double quote is not closed, or is not doubled inside its cell ({error})."
        ) from error


def _refuse_decimal_commas(columns: list[str], cells: list[str], place: str) -> None:
    """Spreadsheets put `;` between cells where the comma is the decimal sign, but 2,5 may also be two numbers."""
    for column, cell in zip(columns, cells, strict=False):
        if column in _ANSWER_COLUMNS and _DECIMAL_COMMA.fullmatch(cell):
            raise UserError(
                f"{place}: the answer {cell} may have a decimal comma, since the file has ';' between its cells. "
                "Save it with decimal points. If this is a list, save the file with ',' between its cells."
            )


def _cell_value(header: str, cell: str) -> Any:
    """Return the list or dict that pandas printed into the cell, or else its text. JSON is read where it is used."""
    if not cell.startswith(("[", "{")):
        return cell
    with suppress(BadRow):
        parse_json(cell)
        return cell
    try:
        value = parse_repr(cell)
    except BadRow:
        return cell
    column = column_name(header)
    if column not in _RESPONSE_COLUMNS and column not in _ANSWER_COLUMNS:
        return value
    # Here [1 2] or {'x': 1} may be the text itself. Tests are read from their text, wherever it comes from.
    is_messages = isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value)
    is_parts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return value if is_messages or (is_parts and column in _ANSWER_COLUMNS) else cell


def _find_header(lines: list[str], name: str, known_columns: Collection[str]) -> tuple[int, str]:
    """Return the index of the line, and the delimiter, that give the most known column names."""

    def fit(candidate: tuple[int, str]) -> tuple[int, bool, bool]:
        line, delimiter = candidate
        cells = next(csv.reader([lines[line]], delimiter=delimiter, skipinitialspace=True), [])
        known = {column_name(cell) for cell in cells}.intersection(known_columns)
        # A lone column has no delimiter to go by. A tab leaves the commas in its questions alone.
        return len(known), len(cells) > 1, len(cells) == 1 and delimiter == "\t"

    best = max(itertools.product(range(len(lines)), _DELIMITERS), key=fit)
    if not fit(best)[0]:
        raise UserError(
            f"{name} has no header with a known column name; it starts with {preview(lines[0].strip())}. "
            "Name the columns `question` and `answer`, or set data.columns.question and data.columns.answer."
        )
    return best
