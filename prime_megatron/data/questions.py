"""A row's question: its text or messages, and the other columns that belong to it."""

import re
import string
from collections.abc import Iterable
from typing import Any

from prime_megatron.data.chat.messages import Messages, as_list, read_messages
from prime_megatron.data.reprs import parse_nested
from prime_megatron.data.values import BadRow, preview

PLACEHOLDER = re.compile(r"\{([^\W\d][\w .-]*)\}")
"""A column's name in `data.columns.question`, as in "{Body} {Question}"."""
_PART_OF_A_QUESTION = re.compile(
    r"(answer_|mc_)?(choice|option|candidate|ending)s?(_?([a-j]|\d+))?|op[a-e]"
    r"|body|stem|statement|context|passage|paragraph|article|story|scenario|background|premise|hypothesis"
    r"|(question|problem)_(body|stem|context)|instruction|input|history|constraints|(in|out)put_(format|spec\w*)"
    r"|(pre|post)_text|table|(image|figure|diagram)s?(_?\d+)?"
)


def read_question(value: Any) -> tuple[str, Messages | None]:
    """Return the plain question, and the messages if it came as a conversation."""
    value = as_list(value)
    if isinstance(value, str):
        question = value.replace("\r\n", "\n").strip()
        if not question:
            raise BadRow("the question is empty")
        if question in ("Total", "TOTAL", "Total:", "Grand Total"):
            raise BadRow("this is a spreadsheet's row of totals, not a question")
        return question, None
    if value is None:
        raise BadRow("the question is empty")
    if not isinstance(value, list):
        raise BadRow(f"the question must be text or a list of messages, and is {preview(value)}")
    messages = read_messages(value)
    asked = next((message["content"].strip() for message in reversed(messages) if message["role"] == "user"), "")
    if not asked:
        raise BadRow("the question is empty: the prompt needs a message with the role `user` and some content")
    if messages[-1]["role"] == "assistant":
        raise BadRow(
            "the prompt ends with the assistant's message, which would give the answer away. `sft` reads such rows, "
            "and `data --sft` shows them"
        )
    return asked, messages


def read_history(value: Any) -> Messages:
    """Convert Alpaca's earlier exchanges, which are pairs of texts."""
    pairs = parse_nested(value) if isinstance(value, str) and value.strip() else value or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow(f"`history` must be a list of pairs of texts, and is {preview(value)}")
    said = [zip(("user", "assistant"), pair, strict=True) for pair in pairs]
    return read_messages([{"role": role, "content": text} for pair in said for role, text in pair])


def cell_text(value: Any) -> str:
    """Write a cell as part of a question. Choices get a line each, behind their labels, or else behind letters."""
    if isinstance(value, str) and value.startswith(('["', '{"')):
        value = parse_nested(value)
    if isinstance(value, dict) and isinstance(value.get("label"), list) and isinstance(value.get("text"), list):
        value = dict(zip(value["label"], value["text"], strict=False))
    if isinstance(value, list):
        letters = string.ascii_uppercase
        value = {letters[at] if len(value) <= len(letters) else at + 1: each for at, each in enumerate(value)}
    if isinstance(value, dict):
        return "\n".join(f"{label}. {each}" for label, each in value.items() if each is not None)
    return "" if value is None or value != value else str(value)  # NaN is an empty cell


def question_like(names: Iterable[str]) -> list[str]:
    """Return those of a file's column names that usually hold a part of the question."""
    names = list(names)
    letters = set("abcdefghij") if {"a", "b", "c"} <= set(names) else set()
    return [name for name in names if name in letters or _PART_OF_A_QUESTION.fullmatch(name)]


def is_missing_from(prompt: str, value: Any) -> bool:
    """Whether a cell holds something that the prompt does not show."""
    if isinstance(value, dict):
        return any(is_missing_from(prompt, each) for key, each in value.items() if key != "label")
    if isinstance(value, list):
        return any(is_missing_from(prompt, each) for each in value)
    if value is None or value != value:
        return False
    return isinstance(value, bytes) or str(value).replace("\r\n", "\n").strip() not in prompt


def left_out_note(columns: str, rows: int, place: str) -> str:
    first = columns.split(", ")[0]
    return (
        f"Columns that look like part of the question, and that the model does not see: {columns}, in {rows:,} "
        f"rows. The first: {place}. To include one, name it in braces beside the question's column, as in "
        f'data.columns.question: "{{question}}\\n{{{first}}}".'
    )
