"""All that one GPU can tell, in under 9 minutes and without the network. It ends with a block to paste into the docs.

python -m benchmarks.gpu_check                # every part
python -m benchmarks.gpu_check prime lora     # these parts alone, which then share the 9 minutes

Each part runs in a process of its own, so the check goes on after a crash or a hang. It exits 1 if a part fails, and 2
if there is no GPU.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

ROOT = Path(__file__).parent.parent
SKIPPED = 77
"""The exit status of a part that cannot run here. A line that starts with "Skipped: " says why."""
DEFAULT_MINUTES = 8.75
LINES_OF_A_FAILURE = 3


@dataclass(frozen=True)
class Part:
    share: int
    """Of the time, in rough seconds. What a part leaves unused goes to the next one."""
    figures: str
    """A pattern for the lines of its output that go into the block."""


MACHINE = Part(25, r"^(Card|Versions): ")
PARTS = {
    "doctor": Part(110, r"^(FAILED|warning|skipped) |^\d+ skipped, \d+ ok"),
    "prime": Part(105, r"^Result: "),
    "experts": Part(60, r"^Result: "),
    "lora": Part(60, r"^Result: "),
    "benchmark": Part(45, r"'s shape in |tokens/s"),
    "tests": Part(120, r"^(FAILED|ERROR|SKIPPED) |^\d+ (passed|failed|skipped)"),
    # Last, so that it gets the time that the others leave: its kernels are tuned on their first use.
    "qwen3.5": Part(60, r"^Result: "),
}


@dataclass(frozen=True)
class Result:
    status: Literal["ok", "skipped", "FAILED"]
    seconds: float
    lines: list[str]


def run_part(command: Sequence[str], figures: str, limit_seconds: float, log: Path) -> Result:
    """Whatever the command leaves running is ended with it, since it could hold the GPU's memory."""
    # The repository itself is on the path, for a machine that has the stack but not this package.
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    started, status = time.monotonic(), None
    # A part that is ended cannot remove its models, which take many gigabytes.
    with log.open("wb") as output, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(
            [*command, "--scratch", scratch], cwd=ROOT, env=environment, start_new_session=True, **streams
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(limit_seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    seconds = time.monotonic() - started

    text = log.read_text(errors="replace")
    lines = [" ".join(line.split()) for line in re.sub(r"\x1b\[[\d;]*m", "", text).splitlines() if line.strip()]
    found = [line.removeprefix("Result: ") for line in lines if re.search(figures, line)]
    if status == SKIPPED:
        return Result("skipped", seconds, [line.partition(" ")[2] for line in lines if line.startswith("Skipped: ")])
    if status == 0 and found:
        return Result("ok", seconds, found)
    if status is None:
        cause = f"stopped at its limit of {limit_seconds:.0f} s; run alone, it has more time"
    else:
        cause = f"exit status {status}" if status else "it reported nothing"
    last = [line for line in lines[-LINES_OF_A_FAILURE:] if not re.search(figures, line)]
    return Result("FAILED", seconds, [cause, *found, *last])


def check(parts: dict[str, Part], command: Sequence[str], seconds: float, logs: Path) -> int:
    """Run `command` with each part's name, and print the block. Returns the exit status."""
    started, results = time.monotonic(), {}
    parts = {"machine": MACHINE, **parts}
    shares_so_far, all_shares = 0, sum(part.share for part in parts.values())
    for name, part in parts.items():
        shares_so_far += part.share
        limit = started + seconds * shares_so_far / all_shares - time.monotonic()
        print(f"{name}, for up to {limit:.0f} s ... ", end="", flush=True)
        result = results[name] = run_part([*command, name], part.figures, limit, logs / f"{name}.log")
        print(result.status, flush=True)
        if name == "machine" and result.status == "skipped":
            print(f"Nothing was checked: {' '.join(result.lines)}", file=sys.stderr)
            return 2
    print(f"\nThe whole output of each part is in {logs}\n")
    print("\n".join(_block(results, time.monotonic() - started)))
    return int(any(result.status == "FAILED" for result in results.values()))


def _block(results: dict[str, Result], seconds: float) -> list[str]:
    lines = []
    for name, result in results.items():
        lines.append(f"{name}: {result.status}, {result.seconds:.0f} s")
        lines += [f"  {line[:240]}" for line in result.lines]
    if left_out := [name for name in PARTS if name not in results]:
        lines.append(f"not asked for: {', '.join(left_out)}")
    statuses = [result.status for name, result in results.items() if name != "machine" or result.status != "ok"]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("ok", "skipped", "FAILED"))
    printable = ("".join(filter(str.isprintable, line.replace("```", "'''"))) for line in lines)
    return ["```", *printable, f"{counts}, in {seconds:.0f} s", "```"]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument("--minutes", type=float, default=DEFAULT_MINUTES, help="for all parts together")
    parser.add_argument("--tiny", action="store_true", help="toy models, whose figures mean nothing")
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    if not 0 < arguments.minutes <= 24 * 60:
        parser.error("--minutes takes a positive number, up to a day's")

    parts = {name: PARTS[name] for name in arguments.parts or PARTS}
    command = [sys.executable, "-m", "benchmarks.gpu_parts", *(["--tiny"] if arguments.tiny else [])]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running part is ended too
    return check(parts, command, 60 * arguments.minutes, Path(tempfile.mkdtemp(prefix="gpu-check-")))


if __name__ == "__main__":
    sys.exit(main())
