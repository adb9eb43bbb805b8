import random
from itertools import combinations
from statistics import fmean

import pytest

from prime_megatron.rewards.best_of_n import Candidate, average_curves, best_of_n_figures


def problem(rng, count):
    """Solutions with many ties, some of them without an answer."""
    answers = [rng.choice(["right", "wrong", "other", None]) for _ in range(count)]
    return [Candidate(float(each == "right"), rng.choices([0.25, 0.5, 1.0], k=2), each) for each in answers]


@pytest.mark.parametrize(("count", "vote_tolerance"), [(6, 1e-12), (9, 0.03)])
def test_a_point_of_the_curve_is_the_mean_over_all_subsets(count, vote_tolerance):
    rng = random.Random(1)
    problems = [problem(rng, count) for _ in range(24)]
    curve = {point["n"]: point for point in best_of_n_figures(problems)["curve"]}
    assert list(curve) == ([1, 2, 4, 6] if count == 6 else [1, 2, 4, 8, 9])
    whole = best_of_n_figures([subset for each in problems for subset in combinations(each, 4)])
    for rule in curve[4].keys() - {"n"}:
        assert curve[4][rule]["value"] == pytest.approx(whole[rule], abs=vote_tolerance if "vote" in rule else 1e-12)
        assert curve[1][rule]["value"] == pytest.approx(fmean(each.acc for row in problems for each in row))


def test_intervals_are_over_problems_and_the_gain_is_paired():
    rescued = [Candidate(1, [0.9], "a"), Candidate(0, [0.1], "b"), Candidate(0, [0.1], "b")]
    lost = [Candidate(0, [0.5], "b")] * 3
    figures = best_of_n_figures([rescued] * 50 + [lost] * 50)
    assert figures["curve"][-1]["best_by_minimum"] == pytest.approx(
        {"value": 0.5, "low": 0.4038, "high": 0.5962}, abs=1e-4
    )
    assert figures["gain_over_majority"]["weighted_vote"] == pytest.approx(
        {"value": 0.5, "low": 0.4003, "high": 0.5997}, abs=1e-4
    )

    both = average_curves([figures, best_of_n_figures([rescued[:2]] * 10)])
    assert [point["best_by_minimum"]["value"] for point in both["curve"]] == pytest.approx([1 / 3, 2 / 3, 0.75])
