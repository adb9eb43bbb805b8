"""Reading one JSON value. Grading processes import this, so it needs only the standard library."""

import json
import sys
from typing import Any


class BadRow(ValueError):
    """What is wrong with one row. Whoever catches it knows the file and the line."""


def _integer(digits: str) -> int | str:
    """Convert an integer, or keep its digits if it is longer than Python converts, as some in APPS are."""
    return digits if 0 < sys.get_int_max_str_digits() < len(digits) else int(digits)


JSON_DECODER = json.JSONDecoder(parse_int=_integer, strict=False)


def parse_json(text: str | bytes) -> Any:
    text = text.decode() if isinstance(text, bytes) else text
    try:
        value = JSON_DECODER.decode(text)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})") from error
    except UnicodeEncodeError as error:
        raise BadRow("a \\u escape holds half of a surrogate pair, which is not a character") from error
    except RecursionError as error:
        raise BadRow("the JSON is nested too deeply") from error
    return value


def preview(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
