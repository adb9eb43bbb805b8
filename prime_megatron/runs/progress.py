"""The terminal's view of a run: a progress bar, or one plain line a step in a log file, and the closing summary."""

import sys
import time
from collections import deque
from contextlib import suppress
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from prime_megatron.runs.metrics import Record, finite
from prime_megatron.support.text import printable

HELD_OUT = {
    "val/acc": "held-out accuracy",
    "val/step_accuracy": "held-out step accuracy",
    "val/first_error_accuracy": "held-out first-error accuracy",
    "val/f1": "held-out first-error F1",
}
_HEADLINE = {"reward/acc": "accuracy {:.1%}", "prm/loss": "loss {:.3f}", "sft/loss": "loss {:.3f}"}
_DETAIL = {"rollout/response_length": "length {:.0f}", "actor/entropy": "entropy {:.2f}", "time/step": "{:.1f} s"}
_PACE_STEPS = 50
NOTABLE_PEAK = 0.03


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02d} min"
    return f"{minutes} min {seconds:02d} s" if minutes else f"{seconds} s"


class Summary:
    """The few figures that close a run, gathered record by record."""

    def __init__(self) -> None:
        self.step = 0
        self.majority: float | None = None
        self.seconds = 0.0
        self.first: dict[str, tuple[int, float]] = {}  # held-out metric -> (step, value)
        self.last: dict[str, tuple[int, float]] = {}
        self.peak: dict[str, tuple[int, float]] = {}

    def add(self, record: Record) -> None:
        self.step = record["step"]
        self.seconds += sum(finite(record.get(name)) or 0 for name in ("time/step", "time/eval"))
        self.majority = finite(record.get("val/majority_accuracy")) or self.majority
        for name in HELD_OUT:
            if (value := finite(record.get(name))) is not None:
                self.first.setdefault(name, (self.step, value))
                self.last[name] = (self.step, value)
                self.peak[name] = max(self.peak.get(name, self.last[name]), self.last[name], key=lambda each: each[1])

    def held_out_lines(self) -> list[str]:
        lines = []
        for name, (first_step, first) in self.first.items():
            last_step, last = self.last[name]
            line = f"{HELD_OUT[name].capitalize()}: {first:.1%} "
            line += f"at step {first_step}" if first_step else "before training"
            if name == "val/step_accuracy" and self.majority is not None:  # an untrained head is no baseline
                line = (
                    f"{HELD_OUT[name].capitalize()}: {last:.1%} at step {last_step}, against {self.majority:.1%} for "
                )
                line += f"always giving the commoner label ({100 * (last - self.majority):+.1f} points)"
            elif self.majority is not None:
                line = f"{HELD_OUT[name].capitalize()}: {last:.1%} at step {last_step}"
            elif last_step != first_step:
                line += f", {last:.1%} at step {last_step} ({100 * (last - first):+.1f} points)"
                if (peak := self.peak[name])[1] > last + NOTABLE_PEAK and peak[0] != first_step:
                    line += f", after a peak of {peak[1]:.1%} at step {peak[0]}"
            lines.append(line + ".")
        return lines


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
        held_out = _describe(record, {name: label + " {:.1%}" for name, label in HELD_OUT.items()})
        held_out += _describe(record, {"val/loss": "held-out loss {:.3f}"})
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
        sources = {
            name.removeprefix("val/acc/"): value for name, value in record.items() if name.startswith("val/acc/")
        }
        if len(sources) > 1:
            self.say("  by source: " + ", ".join(f"{name} {value:.1%}" for name, value in sources.items()))

    def _show_bar(self) -> None:
        if self._console.is_interactive and not self._bar.live.is_started:
            self._bar.start()
            # A rank that is killed cannot restore a hidden cursor.
            self._console.show_cursor(True)


def _describe(record: Record, formats: dict[str, str]) -> list[str]:
    return [text.format(record[name]) for name, text in formats.items() if record.get(name) is not None]
