"""The few figures that close a run, gathered record by record."""

from collections.abc import Sequence

from prime_megatron.runs.metrics import Record, finite

HELD_OUT = {
    "val/acc": "held-out accuracy",
    "val/step_accuracy": "held-out step accuracy",
    "val/first_error_accuracy": "held-out first-error accuracy",
    "val/f1": "held-out first-error F1",
}
SCORE = "val/score"
"""Stands in for `val/acc` when the reward function gives no accuracy."""
NOTABLE_PEAK = 0.03
_PRM_METRICS = ("val/step_accuracy", "val/first_error_accuracy", "val/f1")


class Summary:
    """A run's steps, time and held-out figures. The figures are those since the validation set last changed."""

    def __init__(self, period_starts: Sequence[int] = ()) -> None:
        self.step = 0
        self.majority: float | None = None
        self.seconds = 0.0
        self.skipped_prompts = 0
        self.first: dict[str, tuple[int, float]] = {}  # held-out metric -> (step, value)
        self.last: dict[str, tuple[int, float]] = {}
        self.peak: dict[str, tuple[int, float]] = {}
        self.earlier_lines: list[str] = []
        """The held-out figures of the period before."""
        self._coming_starts = list(period_starts)

    def add(self, record: Record) -> None:
        self.step = record["step"]
        self.seconds += sum(finite(record.get(name)) or 0 for name in ("time/step", "time/eval"))
        figures = {name: value for name in (*HELD_OUT, SCORE) if (value := finite(record.get(name))) is not None}
        if figures and any(start <= self.step for start in self._coming_starts):
            self._coming_starts = [start for start in self._coming_starts if start > self.step]
            self.earlier_lines = self._lines() or self.earlier_lines
            self.first, self.last, self.peak = {}, {}, {}
        self.majority = finite(record.get("val/majority_accuracy")) or self.majority
        if figures:
            self.skipped_prompts = int(finite(record.get("val/overlong_prompts")) or 0)
        for name, value in figures.items():
            self.first.setdefault(name, (self.step, value))
            self.last[name] = (self.step, value)
            self.peak[name] = max(self.peak.get(name, self.last[name]), self.last[name], key=lambda each: each[1])

    def shown_metrics(self) -> list[str]:
        """The held-out metrics to print: the accuracy if the last evaluation had one, and otherwise the score."""
        has_accuracy = "val/acc" in self.last and self.last["val/acc"][0] >= self.last.get(SCORE, (0,))[0]
        return [name for name in self.first if name != (SCORE if has_accuracy else "val/acc")]

    def held_out_lines(self) -> list[str]:
        return [*self._lines(), *self.caveats()]

    def caveats(self) -> list[str]:
        """What the held-out figures leave out."""
        lines = []
        if count := self.skipped_prompts:
            lines.append(f"Held-out figures leave out {count:,} prompts that are longer than data.max_prompt_length.")
        if self.earlier_lines:
            opening = "Before the validation set or its grading changed, and not comparable:"
            lines.append(" ".join([opening, *self.earlier_lines]))
        return lines

    def _lines(self) -> list[str]:
        return [self._line(name) + "." for name in self.shown_metrics()]

    def _line(self, name: str) -> str:
        (first_step, first), (last_step, last), (peak_step, peak) = self.first[name], self.last[name], self.peak[name]
        label, show = HELD_OUT.get(name, "held-out score").capitalize(), "{:.4g}" if name == SCORE else "{:.1%}"
        if name in _PRM_METRICS:  # an untrained head is no baseline
            line = f"{label}: {last:.1%} at step {last_step}"
            if name == "val/step_accuracy" and self.majority is not None:
                line += f", against {self.majority:.1%} for always giving the commoner label"
                line += f" ({100 * (last - self.majority):+.1f} points)"
            return line
        line = f"{label}: {show.format(first)} " + (f"at step {first_step}" if first_step else "before training")
        if last_step != first_step:
            change = f"{last - first:+.4g}" if name == SCORE else f"{100 * (last - first):+.1f} points"
            line += f", {show.format(last)} at step {last_step} ({change})"
            if peak > last + NOTABLE_PEAK and peak_step != first_step:
                line += f", after a peak of {show.format(peak)} at step {peak_step}"
        return line
