"""The one pass over a source: it checks every row, and notes beside it the few facts that counting needs."""

import hashlib
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import to_json

from prime_megatron.data import answers, layouts
from prime_megatron.data.chat.messages import Messages
from prime_megatron.data.held_out import bare_question
from prime_megatron.data.layouts import DatasetLayout, Field
from prime_megatron.data.questions import left_out_note, read_question
from prime_megatron.data.rows import Block, as_row, unpack
from prime_megatron.data.sources import Source
from prime_megatron.data.store import StoredTable
from prime_megatron.data.values import BadRow
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig

FACTS = pa.schema(
    {
        "prompt_key": pa.uint64(),
        "question_key": pa.uint64(),  # of the user's messages alone
        "answer_sum": pa.uint32(),  # 0: no answer
        "has_comma": pa.bool_(),  # one that may be a decimal comma
        "has_dot": pa.bool_(),  # one that may separate thousands
        "looks_like_code": pa.bool_(),  # and is not read as code
        "is_code": pa.bool_(),
        "data_source": pa.string(),
        "layout": pa.string(),
        "left_out": pa.string(),  # columns that look like part of the question
        "fault": pa.string(),  # why the row is left out
    }
)
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+),\d\d?|-?0,\d+")
_THOUSANDS_DOT = re.compile(r"\s*-?[1-9]\d{0,2}(\.\d{3})+\s*")
_PROGRAM = re.compile(r"\s*(def |class \w+[:(]|import \w|from [\w.]+ import |```py)")
_ASKS_FOR_CODE = re.compile(r"```py|(Write|Implement) an? (Python |python )?(function|program)\b")
_MESSAGE_BREAK = "\x1e"

FindLayout = Callable[[tuple[str, ...]], DatasetLayout]


def checked_batches(source: Source, config: DataConfig) -> Iterator[pa.RecordBatch]:
    """Check a source, and yield batches with the columns of `FACTS`, each row's `number`, and the stored `row`."""
    find_layout = layouts.layout_finder(config.columns)
    for index, block in enumerate(source.read(layouts.known_columns(config.columns))):
        facts = facts_by_column(block, find_layout) or facts_by_row(block, find_layout)
        faults = facts[-1]
        if faults.null_count < len(faults) and not config.drop_bad_rows:
            first = pc.index(faults.is_valid(), True).as_py()
            advice = " data.drop_bad_rows=true leaves such rows out." if index or first else ""
            raise UserError(f"{source.place(block.numbers[first], block.is_table)}: {faults[first]}.{advice}")
        yield pa.record_batch(
            [*facts, pa.array(block.numbers, pa.int64()), block.rows], [*FACTS.names, "number", "row"]
        )


def text_key(text: str) -> int:
    """Hash text to 64 bits. Among 2 million prompts, the chance that any two collide is one in 10 million."""
    return int.from_bytes(hashlib.sha1(text.strip().encode(), usedforsecurity=False).digest()[:8])


def answer_sum(truth: Any) -> int:
    return _answer_facts(truth, None)[0]


def left_out_notes(tables: Sequence[StoredTable], kept: np.ndarray, place: Callable[[int], str]) -> list[str]:
    """Name the unread columns that look like part of the question. `place` takes an index into `kept`."""
    named = pa.chunked_array([chunk for table in tables for chunk in table.chunks("left_out")])
    rows = np.flatnonzero(named.is_valid().to_numpy()[kept])
    if not len(rows):
        return []
    columns = dict.fromkeys(name for each in named.take(kept[rows]).unique().to_pylist() for name in each.split(", "))
    return [left_out_note(", ".join(columns), len(rows), place(rows[0]))]


def _looks_like_code(question: str, cell: Any) -> bool:
    return bool(_ASKS_FOR_CODE.search(question) or (isinstance(cell, str) and _PROGRAM.match(cell)))


def _answer_facts(truth: Any, cell: Any) -> tuple[int, bool, bool]:
    """Return the facts answer_sum, has_comma and has_dot. `cell` is the answer as the file has it."""
    if truth is None:
        return 0, False, False
    if not isinstance(truth, str):
        truth = answers.number_text(truth) if answers.is_number(truth) else to_json(truth, bytes_mode="hex").decode()
    has_dot = isinstance(cell, str) and _THOUSANDS_DOT.fullmatch(cell) is not None
    return zlib.crc32(truth.encode()) or 1, _DECIMAL_COMMA.fullmatch(truth) is not None, has_dot


def question_key(question: str, messages: Messages | None) -> int:
    """Hash what the user asks, so that a held-out question is recognised under any system message or instruction."""
    if messages is not None:
        question = _MESSAGE_BREAK.join([turn["content"] for turn in messages if turn["role"] == "user"])
    return text_key(bare_question(question))


def _keys(question: str, messages: Messages | None, preamble: str = "") -> tuple[int, int]:
    """Return the facts prompt_key and question_key."""
    text = question if messages is None else _MESSAGE_BREAK.join([turn["content"] for turn in messages])
    return text_key(preamble + text), question_key(question, messages)


def facts_by_row(block: Block, find_layout: FindLayout) -> list[pa.Array]:
    """Compute `FACTS` one row at a time: for JSON, whose columns have no fixed type, and to find a table's bad row."""
    facts: list[tuple[Any, ...]] = []
    for stored in unpack(block.rows):
        try:
            row = as_row(stored)
            layout = find_layout(tuple(row))
            problem = layout.read(row)
            keys, is_code = _keys(problem.question, problem.messages, problem.preamble), problem.ability == "code"
            cell = layouts.value_at(row, layout.answer[0]) if layout.answer else None
            is_raw_math = not is_code and problem.messages is None
            suspect = is_raw_math and (layout.has_code_columns or _looks_like_code(problem.question, cell))
            names = problem.data_source, layout.name, ", ".join(problem.left_out) or None
            facts.append((*keys, *_answer_facts(problem.ground_truth, cell), suspect, is_code, *names, None))
        except BadRow as fault:
            facts.append((0, 0, 0, False, False, False, False, None, None, None, str(fault)))
    return [pa.array(column, field.type) for column, field in zip(zip(*facts, strict=True), FACTS, strict=True)]


class _NotPlain(Exception):
    """A block that cannot be judged a column at a time."""


def facts_by_column(block: Block, find_layout: FindLayout) -> list[pa.Array] | None:
    """Compute `FACTS` for a table, with no Python object for a row. Returns None if the block needs `facts_by_row`."""
    if not block.is_table:
        return None
    rows = block.rows
    try:
        layout = find_layout(tuple(field.name for field in rows.type))
        if len(layout.answer) > 1 or layout.has_code_columns or not layout.is_one_column:
            return None
        question, answer = _column(rows, layout.question), _column(rows, layout.answer[0] if layout.answer else ())
        if pa.types.is_list(question.type) or pa.types.is_large_list(question.type):
            keys = _message_keys(question)
        else:
            keys = _by_value(question, lambda text: _keys(*read_question(text)), "prompt_key", "question_key")
            for values, pattern in ((question, _ASKS_FOR_CODE.pattern), (answer, f"^{_PROGRAM.pattern}")):
                if _is_text(values) and pc.any(pc.match_substring_regex(values, pattern)).as_py():
                    return None

        def read_answer(value: Any) -> tuple[int, bool, bool, bool]:
            truth, tests = layout.read_answer(value)
            return *_answer_facts(truth, value), layout.is_code or tests is not None

        def read_ability(value: Any) -> tuple[bool | None]:
            ability = layouts.read_ability(value)
            return (None if ability is None else ability == "code",)

        *answer_facts, has_tests = _by_value(answer, read_answer, "answer_sum", "has_comma", "has_dot", "is_code")
        (declared_code,) = _by_value(_column(rows, layout.ability), read_ability, "is_code")
        (sources,) = _by_value(_column(rows, layout.data_source), lambda v: (layouts.read_source(v),), "data_source")
    except (BadRow, _NotPlain):
        return None
    names, nothing = pa.repeat(layout.name, len(rows)), pa.nulls(len(rows), pa.string())
    return [
        *keys,
        *answer_facts,
        pa.repeat(False, len(rows)),
        pc.coalesce(declared_code, has_tests),
        sources,
        names,
        nothing,
        nothing,
    ]


def _column(rows: pa.Array, field: Field) -> pa.Array:
    if not field:
        return pa.nulls(len(rows), pa.string())
    for key in field:
        if not pa.types.is_struct(rows.type) or rows.type.get_field_index(key) < 0:
            raise _NotPlain
        rows = pc.struct_field(rows, [key])
    return rows


def _is_text(values: pa.Array) -> bool:
    return pa.types.is_string(values.type) or pa.types.is_large_string(values.type)


def _by_value(values: pa.Array, read: Callable[[Any], tuple[Any, ...]], *facts: str) -> list[pa.Array]:
    """Call `read` once for each distinct value, and spread its results over the rows."""
    if not (_is_text(values) or pa.types.is_integer(values.type) or pa.types.is_float64(values.type)):
        raise _NotPlain
    encoded = values.dictionary_encode(null_encoding="encode")
    results = zip(*map(read, encoded.dictionary.to_pylist()), strict=True)
    return [
        pa.array(result, FACTS.field(fact).type).take(encoded.indices)
        for result, fact in zip(results, facts, strict=True)
    ]


def _message_keys(prompts: pa.Array) -> list[pa.Array]:
    """Return prompt_key and question_key for well-formed conversations that have one question, at the end."""
    lengths, messages = prompts.value_lengths(), prompts.flatten()
    if prompts.null_count or pc.min(lengths).as_py() == 0:
        raise _NotPlain
    roles, contents = _column(messages, ("role",)), _column(messages, ("content",))
    if not (_is_text(roles) and _is_text(contents)) or roles.null_count or contents.null_count:
        raise _NotPlain
    ends = pc.cumulative_sum(lengths.cast(pa.int64()))
    last = pc.subtract(ends, 1)
    asked = contents.take(last)
    blank = pc.or_(pc.equal(pc.binary_length(asked), 0), pc.utf8_is_space(asked))
    if pc.any(pc.or_(pc.not_equal(roles.take(last), "user"), blank)).as_py():
        raise _NotPlain
    if pc.sum(pc.equal(roles, "system")).as_py() != len(messages) - len(prompts):
        raise _NotPlain
    offsets = pa.concat_arrays([pa.array([0], pa.int64()), ends])
    joined = pc.binary_join(pa.LargeListArray.from_arrays(offsets, contents), pa.scalar(_MESSAGE_BREAK, contents.type))
    return [
        *_by_value(joined, lambda text: (text_key(text),), "prompt_key"),
        *_by_value(asked, lambda text: (question_key(text, None),), "question_key"),
    ]
