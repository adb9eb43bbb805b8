"""Lists and dicts as Python and numpy print them, which is how pandas and `datasets` write them into a CSV cell.

`ast.literal_eval` will not do: numpy leaves out the commas, and Python would join `['a' 'b']` into one string.
Grading processes import this, so it needs only the standard library.
"""

import ast
import re
import warnings
from typing import Any

from prime_megatron.data.values import BadRow, parse_json

_TOKEN = re.compile(
    r"""\s*(?:(?P<text>'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+")"""
    r"|(?P<cut>\.\.\.)"
    r"|(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)(?![\w.+-])"
    r"|(?:np\.)?(?P<constant>True|False|None|nan)_?\b"
    r"|(?P<call>(?:array|list|np\.\w+)\()"
    r"|(?P<option>dtype=[^,)]+|shape=\([\d, ]*\)|,)"
    r"|(?P<mark>[\[\](){}:]))"
)
_JSON_OBJECT = re.compile(r'[\s\[]*\{\s*"')
_CONSTANTS = {"True": True, "False": False, "None": None, "nan": None}
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_COLON = object()
_MAX_DEPTH = 100


def parse_nested(text: str) -> Any:
    """Read a list or a dict from JSON, or from the form in which Python or numpy prints it."""
    try:
        return parse_json(text)
    except BadRow:
        if _JSON_OBJECT.match(text):  # Python puts keys in single quotes
            raise
    return parse_repr(text)


def parse_repr(text: str) -> Any:
    """Read a printed list or dict. Raises `BadRow` for any other text. Nothing in it is run."""
    text, position = text.strip(), 0
    open_brackets: list[tuple[str, list[Any]]] = [("", [])]
    while token := _TOKEN.match(text, position):
        kind = token.lastgroup or ""
        part, items = token[kind], open_brackets[-1][1]
        if kind == "cut":
            raise BadRow("cut short with `...`, as numpy prints a list of over 1,000 items. Save the rows as parquet")
        if len(open_brackets) > _MAX_DEPTH:
            break
        if kind == "call" or part in _CLOSING:
            open_brackets.append((part, []))
        elif part in _CLOSING.values():
            opening = open_brackets[-1][0]
            if _CLOSING.get(opening[-1:]) != part:
                break
            open_brackets.pop()
            open_brackets[-1][1].append(_container(opening, items))
        elif kind != "option":
            items.append(_COLON if kind == "mark" else _scalar(kind, part))
        position = token.end()
    values = open_brackets[0][1]
    if position < len(text) or len(open_brackets) > 1 or len(values) != 1 or not isinstance(values[0], list | dict):
        raise BadRow(f"neither valid JSON nor a list or dict as Python prints it (at character {position + 1})")
    return values[0]


def _scalar(kind: str, token: str) -> Any:
    if kind == "constant":
        return _CONSTANTS[token]
    if kind == "text" and "\\" not in token:
        return token[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):  # of an escape such as \s, which is kept as it is
            value = ast.literal_eval(token)
        str(value).encode()
    except (SyntaxError, ValueError) as error:
        raise BadRow(f"not valid Python ({error})") from error
    return value


def _container(opening: str, items: list[Any]) -> Any:
    if opening == "{":
        keys, colons, values = items[::3], items[1::3], items[2::3]
        in_pairs = len(keys) == len(values) == colons.count(_COLON) and _COLON not in values
        if in_pairs and all(isinstance(key, str) for key in keys):
            return dict(zip(keys, values, strict=True))
    elif _COLON not in items:
        if opening in _CLOSING:
            return items
        if len(items) == 1:  # array([...]) or np.int64(1)
            return items[0]
    raise BadRow("neither valid JSON nor a list or dict as Python prints it")
