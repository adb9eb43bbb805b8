"""The forms in which a model asks for Python to be run."""

import json
import re
from typing import Any, NamedTuple

TAGS = ("<tool_call>", "</tool_call>", "<|python_tag|>")
"""These show in a turn's text, even if the tokenizer calls them special."""
# Ours, and those that Qwen and Llama know from their training.
_NAMES = ("python", "code_interpreter")
_CODE_BLOCK = re.compile(r"```(?:python3?|py)[ \t]*\r?\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE | re.IGNORECASE)
_XML_CALL = re.compile(r"\s*<function=([^>]*)>\s*<parameter=code>\n?(.*)</parameter>", re.DOTALL)
_USAGE = 'Give JSON with "name": "python", and arguments that hold the program as "code".'


class Call(NamedTuple):
    code: str = ""
    problem: str | None = None
    """What to tell the model, if there is nothing to run."""


def code_block(text: str) -> str | None:
    """The first fenced Python block that is closed."""
    found = _CODE_BLOCK.search(text)
    return found[1] if found else None


def find_calls(turn: str, code_blocks: bool) -> list[Call]:
    if code_blocks and (code := code_block(turn)) is not None:
        return [Call(code)]
    said = turn.rpartition("</think>")[2].partition("<think>")[0]  # a call that is only thought of is none
    if "<tool_call>" in said:  # Qwen
        return [_read_call(part.partition("</tool_call>")[0]) for part in said.split("<tool_call>")[1:]]
    _, tagged, rest = said.rpartition("<|python_tag|>")  # Llama: JSON as the whole turn, or after its tag a program
    if re.match(r'\s*\{\s*"(name|type)"\s*:', rest) and re.search(r'"(parameters|arguments)"\s*:', rest):
        return [_read_call(rest)]
    return [Call(rest.strip())] if tagged else []


def _read_call(text: str) -> Call:
    call: Any
    try:
        xml = _XML_CALL.match(text)
        call = {"name": xml[1], "arguments": {"code": xml[2]}} if xml else json.loads(text, strict=False)
        name, arguments = call["name"], call.get("arguments", call.get("parameters"))
        code = (json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments)["code"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return Call(problem=f"The call cannot be read. {_USAGE}")
    if name not in _NAMES:
        return Call(problem=f"There is no tool {name!r:.80}. {_USAGE}")
    return Call(code) if isinstance(code, str) else Call(problem=f"The code is not text. {_USAGE}")
