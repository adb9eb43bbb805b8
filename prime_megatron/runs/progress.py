"""The terminal's view of a run: a progress bar, or one plain line a step in a log file."""

import sys
import time
from collections import deque
from contextlib import suppress
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from prime_megatron.runs.metrics import Record
from prime_megatron.runs.summary import HELD_OUT, SCORE
from prime_megatron.support.text import printable

_HEADLINE = {"reward/acc": "accuracy {:.1%}", "prm/loss": "loss {:.3f}", "sft/loss": "loss {:.3f}"}
_DETAIL = {"rollout/response_length": "length {:.0f}", "actor/entropy": "entropy {:.2f}", "time/step": "{:.1f} s"}
_PACE_STEPS = 50


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02d} min"
    return f"{minutes} min {seconds:02d} s" if minutes else f"{seconds} s"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Go on in silence: the Ctrl-C that asks a run to save also ends the `tee` that it prints to."""
        with suppress(SystemExit):
            super().on_broken_pipe()


class Display:
    """All that a run prints. Messages may quote data and models, so none is read as markup or control codes."""

    def __init__(self, step: int, total_steps: int) -> None:
        self.total_steps = total_steps
        self._step_seconds: deque[float] = deque(maxlen=_PACE_STEPS)
        self._last_time = time.monotonic()
        # FORCE_COLOR makes rich take a log file for a terminal.
        self._console = _Console(force_terminal=sys.stdout.isatty(), soft_wrap=True)
        self._bar = Progress(
            TextColumn("step {task.completed}/{task.total}"),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}", markup=False),
            TextColumn("{task.description}", style="dim", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", completed=step, total=total_steps, status="")

    def say(self, message: str, style: str = "") -> None:
        encoding = self._console.encoding
        with suppress(OSError):  # the log is on a full disk, which is no reason to lose the training
            self._console.print(Text(printable(message).encode(encoding, "backslashreplace").decode(encoding), style))

    def phase(self, name: str) -> None:
        self._bar.update(self._task, description=printable(name))
        self._show_bar()

    def show_step(self, record: Record) -> None:
        step, now = record["step"], time.monotonic()
        if step > 0:
            # By the clock, which counts evaluations and checkpoints; but the first gap may hold the start-up.
            first = None if self._step_seconds else record.get("time/step")
            self._step_seconds.append(first or now - self._last_time)
        self._last_time = now

        headline = _describe(record, _HEADLINE)
        if "reward/acc" not in record:
            headline += _describe(record, {"reward/score": "score {:.4g}"})
        held_out = _describe(record, {name: label + " {:.1%}" for name, label in HELD_OUT.items()})
        held_out += _describe(record, {"val/loss": "held-out loss {:.3f}"})
        if "val/acc" not in record:
            held_out += _describe(record, {SCORE: "held-out score {:.4g}"})
        left = []
        if 0 < step < self.total_steps:
            left = [f"{format_duration(fmean(self._step_seconds) * (self.total_steps - step))} left"]
        counter = f"step {step}/{self.total_steps}"
        if not self._console.is_interactive:
            self.say("  ".join([counter, *headline, *_describe(record, _DETAIL), *held_out, *left]))
            self._show_sources(record)
            return
        if held_out:
            self.say("  ".join([counter, *held_out]))
            self._show_sources(record)
        self._bar.update(self._task, completed=step, total=self.total_steps, status="  ".join(headline + left))
        self._show_bar()

    def close(self) -> None:
        """Remove the bar and give the cursor back."""
        if self._bar.live.is_started:
            self._bar.stop()

    def _show_sources(self, record: Record) -> None:
        prefix, show = ("val/acc/", "{:.1%}") if "val/acc" in record else (f"{SCORE}/", "{:.4g}")
        figures = {name: value for name, value in record.items() if name.startswith(prefix) and value is not None}
        if len(figures) > 1:
            parts = (f"{name.removeprefix(prefix)} {show.format(value)}" for name, value in figures.items())
            self.say(f"  by source: {', '.join(parts)}")

    def _show_bar(self) -> None:
        if self._console.is_interactive and not self._bar.live.is_started:
            self._bar.start()
            # A rank that is killed cannot restore a hidden cursor.
            self._console.show_cursor(True)


def _describe(record: Record, formats: dict[str, str]) -> list[str]:
    return [text.format(record[name]) for name, text in formats.items() if record.get(name) is not None]
