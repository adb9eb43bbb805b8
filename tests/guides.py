"""Follows a page of docs/guides from top to bottom, as its reader would."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.ranks import ROOT

# bash expands the words of each `prime-megatron` command and prints them, so that a test chooses how to start it.
PRELUDE = f"""
set -eu
python() {{ {shlex.quote(sys.executable)} "$@"; }}
prime-megatron() {{ printf '\\1'; printf '%s\\0' "$@"; printf '\\1'; }}
"""


def follow(name, run):
    """Write the page's files into the working directory, run its commands, and compare what they print.

    `run(*words)` does what `prime-megatron WORDS` does, and returns its output.
    """
    output = ""
    for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / "docs/guides" / name).read_text()):
        if language == "bash":
            printed = subprocess.check_output(["bash", "-c", PRELUDE + block], text=True).split("\1")
            output = "".join(run(*part.split("\0")[:-1]) if at % 2 else part for at, part in enumerate(printed))
        elif language == "text":
            assert_shows(output, block)
        else:
            Path(re.match(r"# (\S+)\n", block)[1]).write_text(block)


def assert_shows(output, shown):
    """Each line that a page shows is a line of the output, in order. Numbers may differ, and `...` is any text."""
    lines = map(_without_numbers, output.splitlines())
    for line in shown.splitlines():
        pattern = ".*".join(map(re.escape, _without_numbers(line).split("...")))
        assert line == "..." or any(re.fullmatch(pattern, each) for each in lines), f"{line!r} is not in:\n{output}"


def _without_numbers(line):
    return " ".join(re.sub(r"[+-]?\d+([.,]\d+)*", "0", line).split())
