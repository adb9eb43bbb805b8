"""Labels a response's steps from the accuracy of completions, and decides which steps to complete from."""

from collections.abc import Sequence
from statistics import fmean

from prime_megatron.settings.label import LabelConfig


class StepSearch:
    """The labels of one response. Ask it which steps are `wanted`, `record` their completions, and repeat.

    The last step is judged by the response's own `outcome`. That is None for a response that was cut off, whose last
    step is unfinished and gets no label.
    """

    def __init__(self, steps: int, outcome: float | None, settings: LabelConfig) -> None:
        self._last, self._settings, self._is_cut_off = steps - 1, settings, outcome is None
        self._accuracies: dict[int, Sequence[float]] = {self._last: [outcome or 0.0]}
        # A right response has no first error to search for.
        self._is_proven = outcome == 1 and settings.search == "bisection"

    def wanted(self) -> list[int]:
        """Return the steps to complete from next, or none once the labels are known."""
        if self._is_proven:
            return []
        if self._settings.search == "every_prefix":
            return [step for step in range(self._last) if step not in self._accuracies]
        right, wrong = self._bounds()
        return [(right + wrong) // 2] if wrong - right > 1 else []

    def record(self, step: int, accuracies: Sequence[float]) -> None:
        """Take the accuracies of the completions from the end of this step."""
        self._accuracies[step] = accuracies

    @property
    def found_reward(self) -> bool:
        """Whether the response or a completion was right, or under soft labels at least partly right."""
        return any(map(self._label, self._accuracies))

    def labels(self) -> list[bool | float]:
        """Return the labels of the first steps. After a bisection they end at the first wrong one."""
        labels: list[bool | float]
        if self._is_proven:
            labels = [True] * (self._last + 1)
        elif self._settings.search == "every_prefix":
            labels = [self._label(step) for step in range(self._last + 1)]
        else:
            labels = [*[True] * self._bounds()[1], False]
        return labels[: self._last] if self._is_cut_off else labels

    def _label(self, step: int) -> bool | float:
        accuracies = self._accuracies[step]
        return fmean(accuracies) if self._settings.soft else 1 in accuracies

    def _bounds(self) -> tuple[int, int]:
        """Return the last step that is known to be right, or -1, and the first that is known to be wrong."""
        right = max((step for step in self._accuracies if self._label(step)), default=-1)
        return right, min(step for step in self._accuracies if not self._label(step))
