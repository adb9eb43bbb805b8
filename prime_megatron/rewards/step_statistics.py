"""What a reward model's step scores are worth: finding the first error, and choosing the best of N solutions."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, harmonic_mean
from typing import Any

from prime_megatron.rewards.best_of_n import Candidate, average_curves, best_of_n_figures
from prime_megatron.rewards.statistics import ALL

THRESHOLDS_TRIED = 200
_COUNTS = ("solutions", "erroneous_solutions", "correct_solutions", "problems")
_NOT_AVERAGED = ("best_threshold", "f1_at_best_threshold", "curve", "gain_over_majority")


@dataclass(frozen=True)
class ScoredSolution:
    source: str
    problem: Hashable
    scores: list[float | None]
    """Each step's score, or None for a step that is too long to be read, which takes no part in any figure."""
    chances: list[float]
    """The scores that exist, as probabilities that the steps are right."""
    first_error: int | None
    """The index of the first wrong step. It is -1 if all are right, and None without labels."""
    acc: float | None = None
    answer: str | None = None

    def predicted_error(self, threshold: float) -> int:
        return next((index for index, score in enumerate(self.scores) if score is not None and score <= threshold), -1)

    def labelled_scores(self) -> tuple[list[float], list[float]]:
        """Return the scores of the steps before the first wrong one, and that one's score."""
        end = len(self.scores) if self.first_error is None or self.first_error < 0 else self.first_error
        return _present(self.scores[:end]), _present(self.scores[end : end + 1])

    def miss(self, threshold: float) -> float:
        """Measure how far the worst score is on the wrong side, by the step labels or else by the final answer."""
        if self.first_error is None:
            if self.acc is None or not self.chances:
                return 0.0
            return (threshold - min(_present(self.scores))) * (1 if self.acc == 1 else -1)
        right, wrong = self.labelled_scores()
        return max([threshold - score for score in right] + [score - threshold for score in wrong], default=0.0)


def _present(scores: Iterable[float | None]) -> list[float]:
    return [score for score in scores if score is not None]


def first_error_figures(pairs: Iterable[tuple[int, int]]) -> dict[str, Any]:
    """Compute ProcessBench's F1, with its two accuracies and their counts, from (label, prediction) pairs."""
    hits: dict[bool, list[bool]] = {True: [], False: []}
    for label, predicted in pairs:
        hits[label >= 0].append(label == predicted)
    erroneous, correct = (fmean(hits[kind]) if hits[kind] else None for kind in (True, False))
    return {
        "f1": float(harmonic_mean([each for each in (erroneous, correct) if each is not None])),
        "erroneous_accuracy": erroneous,
        "correct_accuracy": correct,
        "erroneous_solutions": len(hits[True]),
        "correct_solutions": len(hits[False]),
    }


def auc(right: Sequence[float], wrong: Sequence[float]) -> float | None:
    """Compute the chance that a right step scores above a wrong one."""
    wrong = sorted(wrong)
    above = sum(bisect_left(wrong, score) + bisect_right(wrong, score) for score in right)
    return above / (2 * len(right) * len(wrong)) if right and wrong else None


def summarise_scores(solutions: Sequence[ScoredSolution], threshold: float) -> dict[str, dict[str, Any]]:
    """Compute each source's figures. With several sources, `all` has their plain means, as benchmarks report them."""
    by_source = defaultdict(list)
    for each in solutions:
        by_source[f"{ALL} (source)" if each.source == ALL else each.source].append(each)
    summary = {source: _figures(part, threshold) for source, part in sorted(by_source.items())}
    if len(summary) > 1:
        names = dict.fromkeys(name for row in summary.values() for name in row if name not in _NOT_AVERAGED)
        values = {name: [row[name] for row in summary.values() if row.get(name) is not None] for name in names}
        combine: dict[str, Callable] = dict.fromkeys(_COUNTS, sum)
        combine["n"] = max
        with_curves = [row for row in summary.values() if "curve" in row]
        summary[ALL] = {name: combine.get(name, fmean)(each) for name, each in values.items() if each}
        if with_curves:
            summary[ALL] |= average_curves(with_curves)
    return summary


def _figures(solutions: Sequence[ScoredSolution], threshold: float) -> dict[str, Any]:
    figures: dict[str, Any] = {"solutions": len(solutions)}
    # A solution of which no step was read would pass for a right one.
    if labelled := [(each.first_error, each) for each in solutions if each.first_error is not None and each.chances]:

        def at(level: float) -> dict[str, Any]:
            return first_error_figures((label, each.predicted_error(level)) for label, each in labelled)

        right = [score for _, each in labelled for score in each.labelled_scores()[0]]
        wrong = [score for _, each in labelled for score in each.labelled_scores()[1]]
        levels = sorted(right + wrong)
        best = max([threshold, *levels[:: len(levels) // THRESHOLDS_TRIED + 1]], key=lambda level: at(level)["f1"])
        figures |= at(threshold) | {"step_auc": auc(right, wrong), "best_threshold": best}
        figures["f1_at_best_threshold"] = at(best)["f1"]
    problems = defaultdict(list)
    for each in solutions:
        if each.acc is not None:
            problems[each.problem].append(Candidate(each.acc, each.chances, each.answer))
    if any(len(candidates) > 1 for candidates in problems.values()):
        figures |= best_of_n_figures(list(problems.values()))
    return figures
