"""The forms in which a model calls a tool, or asks for Python to be run. A call drafted in thinking is none."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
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
_ARGUMENTS_KEY = re.compile(r'"(parameters|arguments)"\s*:')
_JSON = json.JSONDecoder(strict=False)
_USAGE = 'Give JSON with "name": "python", and arguments that hold the program as "code".'
_XML_USAGE = "Call the function python, with the program in the parameter code."


class ToolCall(NamedTuple):
    """One call of a tool, as `parse_tool_calls` found it."""

    name: str
    arguments: dict[str, Any]
    error: str | None = None
    """Why the call cannot be made, in words for the model. None if it can."""


class _Written(NamedTuple):
    """A call before any check. What cannot be read is None."""

    name: str | None
    arguments: Any
    is_xml: bool = False


class Call(NamedTuple):
    """One call of the built-in Python tool."""

    code: str = ""
    problem: str | None = None
    """What to tell the model, if there is nothing to run."""


def code_block(turn: str, in_thinking: bool = False) -> str | None:
    """Return the first closed, fenced Python block after the turn's thinking."""
    found = _CODE_BLOCK.search(answer_text(turn, in_thinking))
    return found[1] if found else None


def parse_tool_calls(text: str, tools: Sequence[Mapping[str, Any]] = (), in_thinking: bool = False) -> list[ToolCall]:
    """Return the tool calls in a turn of the model's, in order. What the model wrote never raises an error.

    This reads Qwen's `<tool_call>` tags with JSON or XML, Llama's JSON and `<|python_tag|>`, and Mistral's list.
    Given the `tools`' schemas, a call of another tool or without a required argument gets an `error`, and the values in
    XML, which are all text, get their declared types. `in_thinking` says that the turn starts inside thinking.
    """
    schemas = {(function := tool.get("function", tool))["name"]: function.get("parameters") or {} for tool in tools}
    said = answer_text(text, in_thinking)
    written = _written_calls(said) or _listed_calls(said)
    return [_checked(call, schemas) for call in written]


def find_calls(turn: str, code_blocks: bool, in_thinking: bool = False) -> list[Call]:
    """Return a turn's calls of the built-in Python tool."""
    if code_blocks and (code := code_block(turn, in_thinking)) is not None:
        return [Call(code)]
    return list(map(_python_call, _written_calls(answer_text(turn, in_thinking))))


def _written_calls(said: str) -> list[_Written]:
    before, tagged, rest = said.partition("<|python_tag|>")  # Llama: a program or JSON after its tag, or JSON alone
    if not tagged:
        rest = said
    if re.match(r'\s*\{\s*"(name|type)"\s*:', rest) and _ARGUMENTS_KEY.search(rest):
        return [_read_json_call(_decoded(rest))]
    if tagged and "<tool_call>" not in before:
        return [_Written("python", {"code": rest.strip()})]
    return [
        _read_xml_call(each) if _XML_FUNCTION.match(each) else _read_json_call(_decoded(each)) for each in _tagged(said)
    ]


def _listed_calls(said: str) -> list[_Written]:
    """Read Mistral's list of calls. Its tag is a special token, which a turn's text leaves out."""
    listed = said.rpartition("[TOOL_CALLS]")[2]
    if not (re.match(r'\s*\[\s*\{\s*"name"\s*:', listed) and _ARGUMENTS_KEY.search(listed)):
        return []
    return list(map(_read_json_call, _decoded(listed) or [None]))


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


def _decoded(text: str, otherwise: Any = None) -> Any:
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError):
        return otherwise


def _read_json_call(call: Any) -> _Written:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return _Written(None, None)
    arguments = call.get("arguments", call.get("parameters", {}))
    return _Written(call["name"], _decoded(arguments) if isinstance(arguments, str) else arguments)


def _read_xml_call(text: str) -> _Written:
    found = _XML_FUNCTION.match(text)
    assert found
    name, arguments = found[1].strip(), {}
    while found := _XML_PARAMETER.match(text, found.end()):
        arguments[found[1].strip()] = found[2]
    return _Written(name, arguments, is_xml=True)


def _checked(call: _Written, schemas: Mapping[str, Mapping[str, Any]]) -> ToolCall:
    name, arguments = call.name or "", call.arguments
    if not name or not isinstance(arguments, dict):
        return ToolCall(name, {}, "The call cannot be read. It needs a tool's name, and its arguments as an object.")
    if schemas and name not in schemas:
        return ToolCall(name, {}, f"There is no tool {name!r:.80}. The tools are: {', '.join(schemas)}.")
    schema = schemas.get(name, {})
    if call.is_xml:
        properties = schema.get("properties", {})
        arguments = {key: _typed(text.removesuffix("\n"), properties.get(key, {})) for key, text in arguments.items()}
    if missing := [key for key in schema.get("required", ()) if key not in arguments]:
        return ToolCall(name, arguments, f"The call of {name} lacks: {', '.join(missing)}.")
    return ToolCall(name, arguments)


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """Read a value in XML as JSON if its schema allows no text. Templates write constants as Python does."""
    kinds = [each.get("type", "string") for each in schema.get("anyOf", [schema])]
    if any("string" in kind for kind in kinds):
        return text
    return {"True": True, "False": False, "None": None}.get(text.strip(), _decoded(text, otherwise=text))


def _python_call(call: _Written) -> Call:
    usage = _XML_USAGE if call.is_xml else _USAGE
    if call.name is not None and call.name not in PYTHON_NAMES:
        return Call(problem=f"There is no tool {call.name!r:.80}. {usage}")
    if not isinstance(call.arguments, dict) or "code" not in call.arguments:
        return Call(problem=f"The call cannot be read. {usage}")
    if not isinstance(call.arguments["code"], str):
        return Call(problem=f"The code is not text. {usage}")
    return Call(call.arguments["code"])
