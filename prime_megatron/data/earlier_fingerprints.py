"""The fingerprints that versions up to 0.2.0 gave training data, by which their runs are resumed.

Those versions read only the question's column, and of a message only its role, content and calls.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from prime_megatron.data.chat.messages import as_list
from prime_megatron.data.checking import text_key
from prime_megatron.data.layouts import DatasetLayout, column_value, layout_finder, value_at
from prime_megatron.data.rows import Row
from prime_megatron.data.values import BadRow, parse_json
from prime_megatron.settings.data import DataConfig


def prompt_key(row: Row, layout: DatasetLayout) -> int:
    """Return 0 for a row that those versions refused."""
    try:
        asked = _asked(as_list(value_at(row, layout.question)))
    except BadRow:
        return 0
    if isinstance(asked, list) and asked[-1]["role"] == "assistant":
        return 0
    return text_key(asked if isinstance(asked, str) else "\x1e".join(message["content"] for message in asked))


def fingerprint(keys: np.ndarray, config: DataConfig, answers: np.ndarray | None = None) -> str:
    kept = np.flatnonzero(keys)
    if config.drop_duplicates:
        kept = kept[np.sort(np.unique(keys[kept], return_index=True)[1])]
    return hashlib.sha256(keys[kept].tobytes() + (b"" if answers is None else answers[kept].tobytes())).hexdigest()[:16]


def of_demonstrations(rows: Iterable[Row], config: DataConfig) -> list[str]:
    """Return two: for a run that trained on a row's last message, and for one with `rollout.max_turns` above 1."""
    find_layout, keys = layout_finder(config.columns), []
    for row in rows:
        layout = find_layout(tuple(row))
        keys.append([_demonstration_key(row, layout, config.columns.response, every) for every in (False, True)])
    return [fingerprint(each, config) for each in np.array(keys, dtype=np.uint64).T]


def _demonstration_key(row: Row, layout: DatasetLayout, named: str | None, all_turns: bool) -> int:
    try:
        asked = as_list(value_at(row, layout.question))
        reply = _last_reply(asked) if len(layout.question) == 1 else None
        if reply is not None:
            first = [each.get("role") for each in asked].index("assistant") if all_turns else len(asked) - 1
            asked, reply = asked[:first], asked[first:] if all_turns else reply
        found = [column_value(row, name) for name in ([named] if named else ["response", "completion", "solution"])]
        if not named:
            found.insert(2, reply)
        response = next((each for each in found if each is not None), None)
        if all_turns and isinstance(response, list):
            response = list(map(_turn, response))
        else:
            text = str(response) if type(response) is int else _last_reply(response) or response
            response = _text(text)
        return text_key(f"{_asked(asked)}\x1e{response}") or 1
    except BadRow:
        return 0


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise BadRow("not text")
    return value.replace("\r\n", "\n")


def _asked(value: Any) -> Any:
    if not isinstance(value, list):
        return _text(value).strip()
    for message in value:
        _text(message.get("role"))
        _text(message.get("content"))
    return value


def _last_reply(messages: Any) -> Any:
    last = messages[-1] if isinstance(messages, list) and messages else None
    if not isinstance(last, dict) or last.get("role") != "assistant":
        return None
    return last.get("content") or "" if last.get("tool_calls") else last.get("content")


def _turn(message: dict[str, Any]) -> dict[str, Any]:
    calls = message.get("tool_calls") if message.get("role") == "assistant" else None
    content = message.get("content") or "" if calls else message.get("content")
    turn: dict[str, Any] = {"role": _text(message.get("role")), "content": _text(content)}
    if calls:
        turn["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return turn


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else {}
    if "arguments" not in function:
        raise BadRow("no arguments")
    arguments = function["arguments"]
    arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
