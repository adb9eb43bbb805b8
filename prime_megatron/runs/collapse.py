"""Warnings for the known ways in which a policy collapses. Each is given once, until its metric has recovered."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean, median

from prime_megatron.runs.metrics import Record, finite

HISTORY_STEPS = 55

# A cliff: the median of the last few steps against that of the steps before, so that one odd batch is none.
CLIFF_STEPS = 5
CLIFF_BASELINE_STEPS = 2  # at least
LEARNING_GAIN = 0.05  # Answers that grow short and sure while accuracy gains this much are being learned.
SOLVED_ACCURACY = 0.9  # Above this, accuracy has no room to show a gain.

# Reward hacking: the mean of the last steps against that of the steps before.
HACKING_STEPS = 15
HACKING_BASELINE_STEPS = 5  # at least
HACKING_ACCURACY_FALL = 0.1
# In standard errors. The test is repeated at every step of a long run, so the usual 2 or 3 would cry wolf.
ACCURACY_SIGNIFICANCE = 5.0
REWARD_SIGNIFICANCE = 3.0


@dataclass(frozen=True)
class _Cliff:
    metric: str
    label: str
    fraction: float  # of the earlier level, below which the metric has collapsed
    advice: str


_CLIFFS = (
    _Cliff(
        "rollout/response_length",
        "response length",
        0.3,
        "A reward may favour short or empty answers: read the latest samples.",
    ),
    _Cliff(
        "prm/steps_per_response",
        "steps per response",
        0.4,
        "The PRM may favour answers with few steps: give the verifiable reward more weight.",
    ),
    _Cliff(
        "actor/entropy",
        "entropy",
        0.2,
        "The policy has stopped exploring: try a lower actor.lr, a higher upper clip ratio or an entropy bonus.",
    ),
)


class CollapseDetector:
    """A function of the records alone, so a resumed run rebuilds it by replaying `metrics.jsonl`."""

    def __init__(self) -> None:
        self._history: dict[str, deque[tuple[float, float | None]]] = {}  # metric -> (value, accuracy) by step
        self._recovered_at: dict[str, float] = {}  # metric in an episode -> the level that ends the episode

    def observe(self, record: Record) -> list[str]:
        """The warnings that this step sets off."""
        accuracy = finite(record.get("reward/acc"))
        warnings = [
            self._check_cliff(cliff)
            for cliff in _CLIFFS
            if self._remember(cliff.metric, finite(record.get(cliff.metric)), accuracy)
        ]
        # The PRM's plain score where there is one: min-form weighting and the number of steps move its reward.
        reward = finite(record.get("prm/score", record.get("reward/process")))
        if accuracy is not None and self._remember("process", reward, accuracy):
            warnings.append(self._check_hacking())
        return [warning for warning in warnings if warning]

    def _remember(self, metric: str, value: float | None, accuracy: float | None) -> bool:
        if value is not None:
            self._history.setdefault(metric, deque(maxlen=HISTORY_STEPS)).append((value, accuracy))
        return value is not None

    def _in_episode(self, metric: str, level: float) -> bool:
        """Whether the metric has been warned about. On recovery its history restarts, so the dip is no baseline."""
        if metric not in self._recovered_at:
            return False
        if level >= self._recovered_at[metric]:
            del self._recovered_at[metric]
            self._history[metric].clear()
        return True

    def _check_cliff(self, cliff: _Cliff) -> str | None:
        history = list(self._history[cliff.metric])
        before, recent = history[:-CLIFF_STEPS], history[-CLIFF_STEPS:]
        if len(before) < CLIFF_BASELINE_STEPS:
            return None
        was, now = median(value for value, _ in before), median(value for value, _ in recent)
        if self._in_episode(cliff.metric, now) or was <= 0 or now >= cliff.fraction * was:
            return None
        # Only steps at the old level count: later ones may already hold the gain that came with the fall.
        accuracy_before = [accuracy for value, accuracy in before if accuracy is not None and value >= was]
        accuracy_now = [accuracy for _, accuracy in recent if accuracy is not None]
        if accuracy_before and accuracy_now:
            learning = min(median(accuracy_before) + LEARNING_GAIN, SOLVED_ACCURACY)
            if median(accuracy_now) >= learning:
                return None
        self._recovered_at[cliff.metric] = was * (1 + cliff.fraction) / 2
        return f"Possible collapse: {cliff.label} fell from {_level(was)} to {_level(now)}. {cliff.advice}"

    def _check_hacking(self) -> str | None:
        rewards = [reward for reward, _ in self._history["process"]]
        accuracies = [accuracy for _, accuracy in self._history["process"] if accuracy is not None]
        if len(rewards) < HACKING_STEPS + HACKING_BASELINE_STEPS:
            return None
        was, now, accuracy_error = _shift(accuracies)
        if self._in_episode("process", now):
            return None
        reward_was, reward_now, reward_error = _shift(rewards)
        fell = was - now > max(HACKING_ACCURACY_FALL, ACCURACY_SIGNIFICANCE * accuracy_error)
        if not fell or reward_now - reward_was <= REWARD_SIGNIFICANCE * reward_error:
            return None
        self._recovered_at["process"] = was - (was - now) / 4
        return (
            f"Possible reward hacking: the process reward rose from {_level(reward_was)} to {_level(reward_now)} "
            f"while accuracy fell from {was:.0%} to {now:.0%}. The report shows which tokens get the credit."
        )


def _shift(values: list[float]) -> tuple[float, float, float]:
    """The earlier mean, the recent mean, and the standard error of their difference."""
    before, recent = values[:-HACKING_STEPS], values[-HACKING_STEPS:]
    was, now = fmean(before), fmean(recent)
    spread = math.hypot(*(value - was for value in before), *(value - now for value in recent))
    return was, now, spread * math.sqrt((1 / len(before) + 1 / len(recent)) / (len(values) - 2))


def _level(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
