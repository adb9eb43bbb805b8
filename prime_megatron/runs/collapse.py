"""Warnings for the known ways in which a policy collapses. Each is given once, until its metric has recovered."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from prime_megatron.runs.metrics import Record, finite

HISTORY_STEPS = 55
BASELINE_STEPS = 2  # at least
LEARNING_GAIN = 0.05  # Responses that change while accuracy gains this much are being learned.
SOLVED_ACCURACY = 0.9  # Above this, accuracy has no room to show a gain.

HACKING_STEPS, HACKING_BASELINE_STEPS, HACKING_ACCURACY_FALL = 15, 5, 0.1
FALL_STEPS, BEST_STEPS, SMALLEST_FALL = 5, 10, 0.08
# In standard errors. The tests are repeated at every step of a long run, so the usual 2 or 3 would cry wolf.
ACCURACY_SIGNIFICANCE, REWARD_SIGNIFICANCE, FALL_SIGNIFICANCE, HELD_OUT_SIGNIFICANCE = 5.0, 3.0, 6.0, 4.0

_PADDING = (
    "The policy may be padding its responses to collect step rewards: use min-form credit "
    "(reward_model.credit_assignment: 0.1), and give the verifiable reward more weight."
)
_DIVERGING = "Lower actor.lr or add a KL term, and branch from a checkpoint before the fall with run.start_from."
_PROCESS_LABELS = {"reward/process": "process reward", "prm/score": "PRM score of a step"}


class Collapse(NamedTuple):
    message: str
    since: int
    """The step at which the collapse began."""


class _Point(NamedTuple):
    step: int
    value: float
    accuracy: float | None


class _Shift(NamedTuple):
    """A watched change in a metric. Medians of recent and earlier steps are compared, so one odd batch is ignored."""

    metric: str
    label: str
    """The metric's name in a warning, which is that of its chart in the report."""
    limit: Callable[[float], float]
    """Maps the earlier level to the one beyond which the change is a collapse."""
    steps: int
    advice: str


_SHIFTS = (
    _Shift("prm/steps_per_response", "steps per response", lambda was: 1.6 * was, 5, _PADDING),
    _Shift(
        "rollout/truncated_fraction",
        "the share of truncated responses",
        lambda was: was + 0.3,
        3,
        "The policy is not stopping. A process reward may pay for length: prefer min-form credit. Otherwise turn on "
        "algorithm.overlong_buffer, or raise data.max_response_length.",
    ),
    _Shift(
        "rollout/response_length",
        "response length",
        lambda was: 0.3 * was,
        5,
        "A reward may favour short or empty answers: read the latest samples.",
    ),
    _Shift(
        "prm/steps_per_response",
        "steps per response",
        lambda was: 0.4 * was,
        5,
        "The PRM may favour answers with few steps: give the verifiable reward more weight.",
    ),
    _Shift(
        "actor/entropy",
        "entropy",
        lambda was: 0.2 * was,
        5,
        "The policy has stopped exploring: try a lower actor.lr, a higher upper clip ratio or an entropy bonus.",
    ),
)


class CollapseDetector:
    """Watches a run's metrics for collapse. A resumed run rebuilds it by replaying `metrics.jsonl`."""

    def __init__(self) -> None:
        self._history: dict[str, deque[_Point]] = defaultdict(lambda: deque(maxlen=HISTORY_STEPS))
        self._episodes: dict[object, float] = {}
        """The warnings that stand, each with the level at which its metric counts as recovered."""
        self._best: dict[str, _Point] = {}
        self._step = 0

    @property
    def in_collapse(self) -> bool:
        """Whether a warning stands: its metric has not recovered."""
        return bool(self._episodes)

    def observe(self, record: Record) -> list[Collapse]:
        """Take in a step's metrics, and return the warnings that they set off."""
        self._step = record.get("step", self._step + 1)
        accuracy = finite(record.get("reward/acc"))
        watched = {"reward/acc", "val/acc", *_PROCESS_LABELS, *(shift.metric for shift in _SHIFTS)}
        values = {metric: value for metric in watched if (value := finite(record.get(metric))) is not None}
        for metric, value in values.items():
            self._history[metric].append(_Point(self._step, value, accuracy))
        found = [self._check_shift(shift) for shift in _SHIFTS if shift.metric in values]
        if accuracy is not None:
            found += [self._check_hacking(metric) for metric in _PROCESS_LABELS if metric in values]
            found.append(self._check_training_accuracy())
        if "val/acc" in values:
            found.append(self._check_held_out_accuracy(finite(record.get("val/responses")) or 100))
        return [each for each in found if each]

    def _in_episode(self, key: object, metric: str, level: float, rose: bool = False) -> bool:
        """Return whether this warning has been given. On recovery it is lifted, and the metric's history restarts."""
        if key not in self._episodes:
            return False
        if level <= self._episodes[key] if rose else level >= self._episodes[key]:
            del self._episodes[key]
            self._history[metric].clear()
            self._best.pop(metric, None)
        return True

    def _check_shift(self, shift: _Shift) -> Collapse | None:
        history = list(self._history[shift.metric])
        before, recent = history[: -shift.steps], history[-shift.steps :]
        if len(before) < BASELINE_STEPS:
            return None
        was, now = median(each.value for each in before), median(each.value for each in recent)
        limit, rose = shift.limit(was), shift.limit(1) > 1
        if self._in_episode(shift, shift.metric, now, rose) or limit == was or (now <= limit if rose else now >= limit):
            return None
        # Only steps at the old level count: later ones may already hold the gain that came with the change.
        at_old_level = [each for each in before if (each.value <= was if rose else each.value >= was)]
        earlier, lately = (
            [each.accuracy for each in part if each.accuracy is not None] for part in (at_old_level, recent)
        )
        if earlier and lately and median(lately) >= min(median(earlier) + LEARNING_GAIN, SOLVED_ACCURACY):
            return None
        self._episodes[shift] = (was + limit) / 2
        show = "{:.0%}".format if "fraction" in shift.metric else _level
        change = f"{shift.label} {'rose' if rose else 'fell'} from {show(was)} to {show(now)}"
        return Collapse(f"Possible collapse: {change}. {shift.advice}", _onset(history, was, now))

    def _check_hacking(self, metric: str) -> Collapse | None:
        history = [each for each in self._history[metric] if each.accuracy is not None]
        if len(history) < HACKING_STEPS + HACKING_BASELINE_STEPS:
            return None
        was, now, accuracy_error = _means([each.accuracy or 0 for each in history])
        if self._in_episode(metric, metric, now) or self._episodes.keys() - self._best.keys():
            return None
        reward_was, reward_now, reward_error = _means([each.value for each in history])
        fell = was - now > max(HACKING_ACCURACY_FALL, ACCURACY_SIGNIFICANCE * accuracy_error)
        if not fell or reward_now - reward_was <= REWARD_SIGNIFICANCE * reward_error:
            return None
        self._episodes[metric] = was - (was - now) / 4
        return Collapse(
            f"Possible reward hacking: the {_PROCESS_LABELS[metric]} rose from {_level(reward_was)} to "
            f"{_level(reward_now)} while training accuracy fell from {was:.0%} to {now:.0%}. The report shows which "
            "tokens get the credit; give the outcome more weight.",
            history[-HACKING_STEPS].step,
        )

    def _check_training_accuracy(self) -> Collapse | None:
        history = list(self._history["reward/acc"])
        before, recent = history[:-FALL_STEPS], history[-FALL_STEPS:]
        if len(before) < FALL_STEPS:
            return None
        window = before[-BEST_STEPS:]
        # From the differences between steps, which a trend hardly touches.
        noise = math.sqrt(fmean((second.value - first.value) ** 2 for first, second in pairwise(history)) / 2)
        margin = FALL_SIGNIFICANCE * noise * math.sqrt(1 / FALL_STEPS + 1 / len(window))
        earlier = window[-1]._replace(value=fmean(each.value for each in window))
        return self._check_fall(
            "reward/acc", "training accuracy", earlier, fmean(each.value for each in recent), margin
        )

    def _check_held_out_accuracy(self, responses: float) -> Collapse | None:
        point = self._history["val/acc"][-1]
        share = (self._best.get("val/acc", point).value + point.value) / 2
        margin = HELD_OUT_SIGNIFICANCE * math.sqrt(2 * share * max(1 - share, 0) / responses)
        return self._check_fall("val/acc", "held-out accuracy", point, point.value, margin)

    def _check_fall(self, metric: str, label: str, candidate: _Point, now: float, margin: float) -> Collapse | None:
        """Warn when accuracy falls below half of its best value, unless another warning already stands."""
        best = self._best[metric] = max(self._best.get(metric, candidate), candidate, key=lambda each: each.value)
        if self._in_episode(metric, metric, now):
            return None
        if now >= best.value / 2 or best.value - now <= max(SMALLEST_FALL, margin):
            return None
        self._episodes[metric] = 0.75 * best.value
        if len(self._episodes) > 1:
            return None
        cause = f"The updates may be too large. {_DIVERGING}"
        for name, reward in _PROCESS_LABELS.items():
            then = [each.value for each in self._history[name] if each.step <= best.step][-BEST_STEPS:]
            if then and (risen := fmean(each.value for each in list(self._history[name])[-3:])) > max(then):
                cause = f"The {reward} rose from {_level(fmean(then))} to {_level(risen)}, so it may be hacked. "
                cause += "Give the outcome more weight, and prefer min-form credit."
                break
        fall = f"{label} fell from {best.value:.0%} at step {best.step} to {now:.0%}"
        return Collapse(f"Possible collapse: {fall}. {cause}", _onset(self._history[metric], best.value, now))


def _onset(history: Sequence[_Point], was: float, now: float) -> int:
    """Return the first of the last steps that have all gone a good part of the way from `was` to `now`."""
    onset = history[-1].step
    for each in reversed(history):
        if (each.value - was) / (now - was) < 0.15:
            break
        onset = each.step
    return onset


def _means(values: list[float]) -> tuple[float, float, float]:
    """The earlier mean, the recent mean, and the standard error of their difference."""
    before, recent = values[:-HACKING_STEPS], values[-HACKING_STEPS:]
    was, now = fmean(before), fmean(recent)
    spread = math.hypot(*(value - was for value in before), *(value - now for value in recent))
    return was, now, spread * math.sqrt((1 / len(before) + 1 / len(recent)) / (len(values) - 2))


def _level(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
