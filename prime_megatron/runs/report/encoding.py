"""What a page embeds: its data, styles and scripts."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any


def to_json(data: Any) -> str:
    """Compact ASCII JSON without a `<`, so that no text in it can end the script element that holds it."""
    return json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def render_page(title: str, scripts: Sequence[str], data: Any, body: str = "") -> bytes:
    """Put a page together. `title` and `body` are markup, and `scripts` names the files that follow the shared ones."""
    style = _asset("page.css")
    script = "\n".join(map(_asset, ("dom.js", "plot.js", "saving.js", *scripts)))
    hashes = {"style_hash": _digest(style), "script_hash": _digest(script)}
    template = Template(_asset("page.html"))
    return template.substitute(hashes, title=title, style=style, script=script, data=to_json(data), body=body).encode()


def _asset(name: str) -> str:
    return files(str(__package__)).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    """The hash by which the page's content security policy allows this inline text, and no other."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
