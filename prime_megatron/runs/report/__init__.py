"""One self-contained HTML page about one or several runs. Reads their folders only, and imports no torch."""

import base64
import hashlib
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

from prime_megatron.errors import UserError, writing
from prime_megatron.runs.report.contents import describe_runs
from prime_megatron.runs.report.encoding import to_json

_SCRIPTS = ("dom.js", "charts.js", "samples.js", "page.js")

__all__ = ["write_report"]


def write_report(run_dirs: Sequence[Path], out: Path) -> None:
    """Write the page to `out`. The runs may be finished, live or crashed."""
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name the HTML file to write.")
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report's file name must end in .html, and {out} does not.")
    runs = describe_runs(run_dirs)
    style = _asset("page.css")
    script = "\n".join(_asset(name) for name in _SCRIPTS)
    page = Template(_asset("page.html")).substitute(
        style=style, style_hash=_digest(style), script=script, script_hash=_digest(script), data=to_json(runs)
    )
    partial = out.with_name(f".{out.name}.{os.getpid()}")
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(page, encoding="utf-8", newline="\n")
            partial.replace(out)
        finally:
            partial.unlink(missing_ok=True)


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    """The hash by which the page's content security policy allows this inline text, and no other."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
