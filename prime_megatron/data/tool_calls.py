"""The forms in which a model asks for Python to be run. A call that is only drafted in thinking is none."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from prime_megatron.data.chat.thinking import answer_text

TAGS = ("<tool_call>", "</tool_call>", "<|python_tag|>")
"""These show in a turn's text, even if the tokenizer calls them special."""
# Ours, and those that Qwen and Llama know from their training.
PYTHON_NAMES = ("python", "code_interpreter")
_CODE_BLOCK = re.compile(r"```(?:python3?|py)[ \t]*\r?\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE | re.IGNORECASE)
# A tag counts only between the parts of a call, so that a program may spell one.
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:(?<=[}>\s])</tool_call>|(?=<tool_call>\s*(?:\{\s*\"|<f))|\Z)", re.DOTALL)
_XML_FUNCTION = re.compile(r"\s*<function=([^>]*)>")
_XML_PARAMETER = re.compile(
    r"\s*<parameter=([^>]*)>\n?(.*?)</parameter>(?=\s*(?:<parameter=|</function>|\Z))", re.DOTALL
)
_JSON = json.JSONDecoder(strict=False)
_USAGE = 'Give JSON with "name": "python", and arguments that hold the program as "code".'
_XML_USAGE = "Call the function python, with the program in the parameter code."


class Call(NamedTuple):
    code: str = ""
    problem: str | None = None
    """What to tell the model, if there is nothing to run."""


def code_block(turn: str, in_thinking: bool = False) -> str | None:
    """Return the first closed, fenced Python block after the turn's thinking."""
    found = _CODE_BLOCK.search(answer_text(turn, in_thinking))
    return found[1] if found else None


def find_calls(turn: str, code_blocks: bool, in_thinking: bool = False) -> list[Call]:
    if code_blocks and (code := code_block(turn, in_thinking)) is not None:
        return [Call(code)]
    said = answer_text(turn, in_thinking)
    before, tagged, rest = said.partition("<|python_tag|>")  # Llama: a program or JSON after its tag, or JSON alone
    if not tagged:
        rest = said
    if re.match(r'\s*\{\s*"(name|type)"\s*:', rest) and re.search(r'"(parameters|arguments)"\s*:', rest):
        return [_read_json_call(rest)]
    if tagged and "<tool_call>" not in before:
        return [Call(rest.strip())]
    return [_read_xml_call(each) if _XML_FUNCTION.match(each) else _read_json_call(each) for each in _tagged(said)]


def _tagged(said: str) -> Iterator[str]:
    """Yield what each of Qwen's `<tool_call>` tags holds. Valid JSON is taken whole, whatever its strings spell."""
    position = 0
    while found := _TAGGED_CALL.search(said, position):
        start = found.end(1) - len(found[1].lstrip())
        try:
            end = position = _JSON.raw_decode(said, start)[1]
        except (ValueError, RecursionError):
            end, position = found.end(1), found.end()
        yield said[start:end]


def _read_json_call(text: str) -> Call:
    try:
        call = _JSON.decode(text)
        name, arguments = call["name"], call.get("arguments", call.get("parameters"))
        return _call(name, _JSON.decode(arguments) if isinstance(arguments, str) else arguments, _USAGE)
    except (ValueError, KeyError, TypeError, RecursionError):
        return Call(problem=f"The call cannot be read. {_USAGE}")


def _read_xml_call(text: str) -> Call:
    found = _XML_FUNCTION.match(text)
    assert found
    name, arguments = found[1].strip(), {}
    while found := _XML_PARAMETER.match(text, found.end()):
        arguments[found[1].strip()] = found[2]
    return _call(name, arguments, _XML_USAGE)


def _call(name: Any, arguments: Any, usage: str) -> Call:
    if name not in PYTHON_NAMES:
        return Call(problem=f"There is no tool {name!r:.80}. {usage}")
    if not isinstance(arguments, dict) or "code" not in arguments:
        return Call(problem=f"The call cannot be read. {usage}")
    if not isinstance(arguments["code"], str):
        return Call(problem=f"The code is not text. {usage}")
    return Call(arguments["code"])
