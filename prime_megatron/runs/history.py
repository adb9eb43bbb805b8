"""What a run's metrics say about its models: which is the best, and whether the last one has collapsed."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from prime_megatron.runs.collapse import SMALLEST_FALL, Collapse, CollapseDetector
from prime_megatron.runs.metrics import CHANGES_FILE, METRICS_FILE, Journal, Record, finite
from prime_megatron.runs.summary import NOTABLE_PEAK, Summary

# Models are ranked by the first of these that the run reports. The sign makes higher better.
HELD_OUT_SIGNS = {"val/acc": 1, "val/score": 1, "val/f1": 1, "val/loss": -1}
TRAINING_METRICS = ("reward/acc", "reward/score")
TRAINING_STEPS = 5
"""Without an evaluation, a checkpoint is judged by the responses of up to so many steps after it."""
NEW_MEASURE = "new_measure_from"
"""In changes.jsonl: the first step whose figures cannot be compared with earlier ones."""


class Evaluation(NamedTuple):
    """The held-out figure by which the model of a step is ranked."""

    step: int
    metric: str
    value: float


class History:
    """The figures that rank a run's models. A resumed run and the report rebuild them from the run's records.

    A period is a stretch of steps with one validation set and one way of grading. Figures are compared within one only.
    """

    def __init__(self, period_starts: Sequence[int] = ()) -> None:
        self.period_starts = sorted(period_starts)
        self.summary = Summary(self.period_starts)
        self.last_step = -1
        self._detector, self._collapse_began = CollapseDetector(), 0
        self._values: dict[str, dict[int, float]] = {name: {} for name in (*HELD_OUT_SIGNS, *TRAINING_METRICS)}

    @classmethod
    def read(cls, run_dir: Path) -> "History":
        history = cls(period_starts(run_dir))
        for record in Journal(run_dir / METRICS_FILE):
            history.add(record)
        return history

    def add(self, record: Record) -> list[Collapse]:
        """Take in a step's record, and return the collapse warnings that it sets off."""
        self.last_step = record["step"]
        self.summary.add(record)
        for name, by_step in self._values.items():
            if (value := finite(record.get(name))) is not None:
                by_step[self.last_step] = value
        if self.period_of(self.last_step) < len(self.period_starts):
            record = {name: value for name, value in record.items() if not name.startswith(("val/", "reward/"))}
        was_in_collapse, warnings = self._detector.in_collapse, self._detector.observe(record)
        if warnings and not was_in_collapse:
            self._collapse_began = min(warning.since for warning in warnings)
        return warnings

    def period_of(self, step: int) -> int:
        return bisect_right(self.period_starts, step)

    def are_comparable(self, step: int, other: int) -> bool:
        return self._is_evaluated(step) and self._is_evaluated(other) and self.period_of(step) == self.period_of(other)

    def best_evaluation(self, steps: Collection[int]) -> Evaluation | None:
        """The best of these steps' evaluations in the latest period that has one. A tie goes to the earliest."""
        evaluated = sorted(step for step in steps if self._is_evaluated(step))
        if not evaluated:
            return None
        metric = next(name for name in HELD_OUT_SIGNS if evaluated[-1] in self._values[name])
        values, period = self._values[metric], self.period_of(evaluated[-1])
        rivals = [step for step in evaluated if step in values and self.period_of(step) == period]
        best = max(rivals, key=lambda step: HELD_OUT_SIGNS[metric] * values[step])
        return Evaluation(best, metric, values[best])

    def best_checkpoints(self, steps: Collection[int]) -> list[int]:
        """Which of these steps' checkpoints to keep, the one to recommend first.

        They are the best by held-out figure, and the best in training unless it was evaluated too; both for this
        period and for the one before, since a run may collapse right after a change.
        """
        kept = []
        for period in sorted({self.period_of(step) for step in steps}, reverse=True)[:2]:
            own = [step for step in steps if self.period_of(step) == period]
            if evaluation := self.best_evaluation(own):
                kept.append(evaluation.step)
            judged = [(figure, step) for step in own if (figure := self._in_training(step)) is not None]
            if judged and not self._is_evaluated(best := max(judged)[1]):
                kept.append(best)
        return kept

    def collapse_step(self) -> int | None:
        """The step at which a collapse began, if a warning stands and the last model is clearly not the best."""
        if not self._detector.in_collapse:
            return None
        period = [
            step
            for step in sorted(set().union(*self._values.values()))
            if self.period_of(step) == len(self.period_starts)
        ]
        best, last = self.best_evaluation(period), self.best_evaluation([self.last_step])
        if best and last and len(list(filter(self._is_evaluated, period))) > 1:
            has_fallen = abs(best.value - last.value) > NOTABLE_PEAK
        else:
            figures = [each for each in map(self._in_training, period) if each is not None]
            has_fallen = bool(figures) and max(figures) - fmean(figures[-TRAINING_STEPS:]) > SMALLEST_FALL
        return self._collapse_began if has_fallen else None

    def _is_evaluated(self, step: int) -> bool:
        return any(step in self._values[name] for name in HELD_OUT_SIGNS)

    def _in_training(self, step: int) -> float | None:
        """How well this step's model did on training prompts. The next step's responses are the first of its own."""
        values = next((self._values[name] for name in TRAINING_METRICS if self.last_step in self._values[name]), {})
        later = range(step + 1, step + 1 + TRAINING_STEPS)
        found = [values[each] for each in later if each in values and self.period_of(each) == self.period_of(step + 1)]
        return fmean(found) if found else None


def period_starts(run_dir: Path) -> list[int]:
    starts = (record.get(NEW_MEASURE) for record in Journal(run_dir / CHANGES_FILE))
    return [step for step in starts if type(step) is int]
