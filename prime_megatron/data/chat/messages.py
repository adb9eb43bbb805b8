"""From messages as files have them (OpenAI's, ShareGPT's, Anthropic's) to the form that chat templates take.

A message has a `role` and its `content` as text. An assistant's may also have `reasoning_content`, `tool_calls` whose
arguments are an object, and `weight: 0` if it is not to be trained on.
"""

import json
import re
from typing import Any

from prime_megatron.data.reprs import parse_nested
from prime_megatron.data.values import BadRow, preview

Message = dict[str, Any]
Messages = list[Message]

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_OBJECTS_AS_TEXT = re.compile(r"[\s\[]*\{")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "developer": "system",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
}
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT gives a call a message of its own
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss", "train")  # OpenAI's, ms-swift's and Axolotl's
_TEXT_PARTS = ("text", "input_text", "output_text")
_OTHER_PARTS = ("thinking", "reasoning", "tool_use", "tool_result")


def as_list(value: Any) -> Any:
    """Parse text that holds a list of messages, as a CSV cell does. Any other value is returned as it is."""
    return parse_nested(value) if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value) else value


def read_messages(values: list[Any], from_table: bool = False) -> Messages:
    """Check and convert a conversation.

    A table gives every object the keys of all its rows, with null for those that it lacks, and files that were exported
    from one keep them. A user's message with `tool_calls: null` shows that. There, null arguments are padding.
    """
    is_padded = from_table or any(
        isinstance(each, dict) and each.get("role") == "user" and each.get("tool_calls", []) is None for each in values
    )
    messages: Messages = []
    for value in values:
        if not isinstance(value, dict):
            raise _malformed(value)
        if len(value) == 2 and value.get("role") in _USUAL_ROLES and isinstance(value.get("content"), str):
            messages.append(value)
            continue
        message = _renamed(value)
        if message["role"] not in _CALL_ROLES:
            messages += _read_message(message, is_padded)
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        calls = [*messages[-1].get("tool_calls", []), *_read_calls(message.get("content"), is_padded)]
        messages[-1] = messages[-1] | {"tool_calls": calls} | _weight(message)
    return messages


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Return a row's tools as JSON schemas in OpenAI's form. None if the value is something else, such as names."""
    if isinstance(value, str) and _OBJECTS_AS_TEXT.match(value):
        value = parse_nested(value)
    if value in (None, "", "[]"):
        return []
    values = value if isinstance(value, list) else [value]
    values = [parse_nested(each) if isinstance(each, str) and each.startswith("{") else each for each in values]
    if not all(isinstance(each, dict) for each in values):
        return None
    tools = [_without_nulls(each) if _has_padding(each) else each for each in values]
    tools = [tool if "function" in tool else _as_function(tool) for tool in tools]
    for tool in tools:
        function = tool["function"]
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return None
        if isinstance(function.get("parameters"), str):
            tool["function"] = function | {"parameters": parse_nested(function["parameters"])}
    return tools


def _as_function(schema: dict[str, Any]) -> dict[str, Any]:
    renamed = {"parameters" if key == "input_schema" else key: each for key, each in schema.items() if key != "type"}
    return {"type": "function", "function": renamed}


def _malformed(value: Any) -> BadRow:
    return BadRow(f"a message needs `role` and `content` as text, and this is {preview(value)}")


def _renamed(value: dict[str, Any]) -> Message:
    """Give ShareGPT's keys and roles their usual names, and drop the keys that are null."""
    names = {"from": "role", "value": "content"}
    message = {names.get(key, key): each for key, each in value.items() if each is not None}
    if not isinstance(role := message.get("role"), str):
        raise _malformed(value)
    known = role.strip().lower()
    return message | {"role": known if known in (*_USUAL_ROLES, *_CALL_ROLES) else _ROLES.get(known, role)}


def _read_message(message: Message, is_padded: bool) -> Messages:
    """Return the message, behind any results of tools that were among its parts."""
    role, content = message["role"], message.get("content")
    parts = _parts(content, role)
    thoughts = [message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str) and message[key].strip()]
    thoughts += [_text_of(part) for part in parts if part["type"] in ("thinking", "reasoning")]
    calls = _read_calls(message.get("tool_calls") or message.get("function_call") or [], is_padded)
    calls += _read_calls([part for part in parts if part["type"] == "tool_use"], is_padded)
    if content is None and not (role == "assistant" and (calls or thoughts)):
        raise _malformed(message)
    results = [
        _without_nulls({"role": "tool", "content": _result_text(part), "tool_call_id": part.get("tool_use_id")})
        for part in parts
        if part["type"] == "tool_result"
    ]
    read = (*_REASONING_KEYS, *_WEIGHT_KEYS, "tool_calls", "function_call")
    kept = {key: each for key, each in message.items() if key not in read}
    kept["content"] = "".join(_text_of(part) for part in parts if part["type"] in _TEXT_PARTS)
    if role == "assistant":
        kept |= _weight(message)
        if thoughts:
            kept["reasoning_content"] = "\n".join(dict.fromkeys(thoughts))
        if calls:
            kept["tool_calls"] = calls
    return results if results and not kept["content"] else [*results, kept]


def _parts(content: Any, role: str) -> list[dict[str, Any]]:
    """Return content of any form as a list of parts, each with a `type`."""
    if content is None or isinstance(content, str):
        return [{"type": "text", "text": content or ""}]
    listed = content if isinstance(content, list) else [content]
    has_types = all(isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, *_OTHER_PARTS) for part in listed)
    if role == "tool" and not (listed and has_types):  # a result that is data
        return [{"type": "text", "text": json.dumps(content, ensure_ascii=False, default=str)}]
    parts = []
    for part in listed:
        if isinstance(part, str) or type(part) is int:
            parts.append({"type": "text", "text": str(part)})
        elif isinstance(part, dict) and (part.get("type") or "text") in (*_TEXT_PARTS, *_OTHER_PARTS):
            parts.append(part | {"type": part.get("type") or "text"})
        else:
            raise BadRow(f"a message can hold only text, and this part is {preview(part)}")
    return parts


def _text_of(part: dict[str, Any]) -> str:
    for key in ("text", "thinking", "value", "content"):
        if isinstance(part.get(key), str):
            return part[key]
    raise BadRow(f"a message can hold only text, and this part is {preview(part)}")


def _result_text(part: dict[str, Any]) -> str:
    return "".join(map(_text_of, _parts(part.get("content"), "tool")))


def _weight(message: Message) -> dict[str, int]:
    weights = [message[key] for key in _WEIGHT_KEYS if key in message]
    if any(weight not in (0, 1) for weight in weights):
        raise BadRow(f"a message's weight must be 0 or 1, and is {preview(weights[0])}")
    return {} if all(weights) else {"weight": 0}


def _read_calls(value: Any, is_padded: bool) -> list[dict[str, Any]]:
    if isinstance(value, str):
        value, is_padded = parse_nested(value), False
    return [_read_call(call, is_padded) for call in (value if isinstance(value, list) else [value])]


def _read_call(call: Any, is_padded: bool) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call needs a `name` and `arguments`, and this is {preview(call)}")
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "input") if function.get(key)), {})
    if isinstance(arguments, str):  # OpenAI's form, which a template would quote again
        arguments = parse_nested(arguments)
    elif is_padded:
        arguments = _without_nulls(arguments)
    if not isinstance(arguments, dict):
        raise BadRow(f"a tool call's arguments must be an object, and are {preview(arguments)}")
    checked = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return checked | {"id": str(call["id"])} if call.get("id") else checked


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _has_padding(schema: Any) -> bool:
    """Whether a JSON schema has nulls that are padding. Only a default or a constant can really be null."""
    if isinstance(schema, dict):
        return any(
            _has_padding(each) if each is not None else key not in ("default", "const") for key, each in schema.items()
        )
    return isinstance(schema, list) and any(map(_has_padding, schema))
