"""Best-of-N: the accuracy of each rule for choosing among a problem's solutions, for each N up to all that there are.

For a smaller N, a rule's accuracy is its mean over the subsets of that size.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import combinations, groupby
from statistics import fmean
from typing import Any, NamedTuple

from prime_megatron.rewards.statistics import pass_at_size
from prime_megatron.support.intervals import Estimate, average_estimate, mean_estimate, share_estimate

_VOTES = ("weighted_vote", "majority_vote")
_RIVALS_OF_MAJORITY = ("best_by_minimum", "best_by_product", "best_by_last_step", "weighted_vote")
_MAX_SUBSETS = 70
"""A vote is held in every subset if there are no more than this, which covers up to 8 solutions."""
_SHUFFLES = 16
"""Otherwise the solutions are shuffled so many times, and cut into subsets."""


class Candidate(NamedTuple):
    """One solution to a problem. `chances` has the probability that each of its steps is right."""

    acc: float
    chances: Sequence[float]
    answer: str | None


def best_of_n_figures(problems: Sequence[Sequence[Candidate]]) -> dict[str, Any]:
    """Compute each rule's accuracy at the full N, the `curve` over N, and each rule's `gain_over_majority`.

    Intervals are over problems. A problem with fewer than N solutions takes part with all that it has.
    """
    n = max(map(len, problems))
    has_answers = any(each.answer is not None for problem in problems for each in problem)
    rng, curve = random.Random(0), []
    for size in sorted({n, *(1 << power for power in range(n.bit_length()))}):
        rows = [_accuracies(problem, min(size, len(problem)), rng) for problem in problems]
        rules = [rule for rule in rows[0] if has_answers or rule not in _VOTES]
        curve.append({"n": size} | {rule: asdict(share_estimate([row[rule] for row in rows])) for rule in rules})
    figures = {"problems": len(problems), "n": n} | dict.fromkeys(_VOTES)
    figures |= {rule: fmean(row[rule] for row in rows) for rule in rules}
    gains = {
        rule: asdict(mean_estimate([row[rule] - row["majority_vote"] for row in rows]))
        for rule in _RIVALS_OF_MAJORITY
        if has_answers and len(problems) > 1
    }
    return {**figures, "curve": curve, "gain_over_majority": gains}


def average_curves(sources: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Average the curves and gains of several sources. Beyond its own N, a source takes part with its last point."""

    def average(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        rules = dict.fromkeys(rule for row in rows for rule in row if rule != "n")
        return {
            rule: asdict(average_estimate([Estimate(**row[rule]) for row in rows if rule in row])) for rule in rules
        }

    curve = []
    for size in (point["n"] for point in max(sources, key=lambda source: source["n"])["curve"]):
        points = [[point for point in source["curve"] if point["n"] <= size][-1] for source in sources]
        curve.append({"n": size} | average(points))
    return {"curve": curve, "gain_over_majority": average([source["gain_over_majority"] for source in sources])}


def _accuracies(problem: Sequence[Candidate], size: int, rng: random.Random) -> dict[str, float]:
    """Compute the accuracy of each rule on `size` of a problem's solutions. A tie is a draw by lot."""
    accs, chances = [each.acc for each in problem], [each.chances or [0.0] for each in problem]
    lowest, even = list(map(min, chances)), [1.0] * len(problem)
    log_products = [sum(math.log(chance) if chance else -math.inf for chance in row) for row in chances]
    subsets = _subsets(len(problem), size, rng)
    return {
        "mean_accuracy": fmean(accs),
        "best_by_minimum": _best_by(lowest, accs, size),
        "best_by_product": _best_by(log_products, accs, size),
        "best_by_last_step": _best_by([row[-1] for row in chances], accs, size),
        "weighted_vote": fmean([_vote(problem, subset, lowest) for subset in subsets]),
        "majority_vote": fmean([_vote(problem, subset, even) for subset in subsets]),
        "pass_at_n": pass_at_size(accs, size),
    }


def _best_by(ranks: Sequence[float], accs: Sequence[float], size: int) -> float:
    """Compute exactly the mean accuracy of the highest-ranked solution, over all subsets of this size."""
    below, shares = 0, []
    for _, tie in groupby(sorted(zip(ranks, accs, strict=True)), key=lambda pair: pair[0]):
        tied = [acc for _, acc in tie]
        # These are the subsets whose highest rank is this one.
        subsets = math.comb(below + len(tied), size) - math.comb(below, size)
        shares.append(subsets / math.comb(len(accs), size) * fmean(tied))
        below += len(tied)
    return min(1.0, math.fsum(shares))


def _subsets(count: int, size: int, rng: random.Random) -> list[Sequence[int]]:
    if size == 1 or math.comb(count, size) <= _MAX_SUBSETS:
        return list(combinations(range(count), size))
    orders = [rng.sample(range(count), count) for _ in range(_SHUFFLES)]
    return [order[start : start + size] for order in orders for start in range(0, count - size + 1, size)]


def _vote(problem: Sequence[Candidate], subset: Iterable[int], weights: Sequence[float]) -> float:
    """Return the accuracy of the answer with the most weight. A solution without an answer does not vote."""
    voters = defaultdict(list)
    for index in subset:
        voters[problem[index].answer].append(index)
    if len(voters) > 1:
        voters.pop(None, None)
    tallies = [(math.fsum(weights[index] for index in own), own) for own in voters.values()]
    most = max(weight for weight, _ in tallies)
    return fmean([fmean([problem[index].acc for index in own]) for weight, own in tallies if weight == most])
