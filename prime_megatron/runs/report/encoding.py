"""The page's data as text."""

import json
from typing import Any


def to_json(data: Any) -> str:
    """Compact ASCII JSON without a `<`, so that no text in it can end the script element that holds it."""
    return json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
