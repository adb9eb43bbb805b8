import random

import pytest

from prime_megatron.rewards.grading import Grade
from prime_megatron.rewards.statistics import print_summary, summarise


def group(answers, right="a"):
    return [Grade(float(a == right), float(a == right), "graded", answer=None if a == "-" else a) for a in answers]


def test_by_source_and_overall():
    timeout, ungraded = Grade(0, 0, "timeout"), Grade(0, 0, "no_ground_truth")
    summary = summarise(
        [("x", group("aabc")), ("x", group("abbb")), ("y", [*group("bcd"), timeout]), ("z", [ungraded] * 4)]
    )
    assert list(summary) == ["x", "y", "all"]
    x, overall = summary["x"], summary["all"]
    assert (x.prompts, x.k, x.accuracy.value, x.pass_at_k.value, x.majority.value) == (2, 4, 3 / 8, 1, 0.5)
    assert (overall.prompts, overall.accuracy.value, overall.timeouts, overall.errors) == (3, 0.25, 1, 0)
    assert summarise([]) == {}


@pytest.mark.parametrize(("answers", "majority"), [("aabb", 0.5), ("bbaa", 0.5), ("---a", 1), ("abbc", 0)])
def test_majority(answers, majority):
    assert summarise([("x", group(answers))])["x"].majority.value == majority


def test_a_partly_right_program_does_not_pass():
    summary = summarise([("all", [Grade(0.9, 0.9, "graded")])])
    assert list(summary) == ["all (source)", "all"]
    assert (summary["all"].pass_at_k.value, summary["all"].majority) == (0, None)


@pytest.mark.parametrize(("right", "total", "low", "high"), [(15, 30, 0.3315, 0.6685), (0, 20, 0, 0.1611)])
def test_one_sample_gives_wilsons_interval(right, total, low, high):
    accuracy = summarise([("x", group("a" if index < right else "b")) for index in range(total)])["x"].accuracy
    assert (accuracy.low, accuracy.high) == pytest.approx((low, high), abs=1e-4)


def test_intervals_cover_the_truth_when_responses_are_correlated():
    rng = random.Random(0)
    covered = 0
    for _ in range(400):
        chances = [rng.betavariate(0.3, 0.7) for _ in range(30)]
        groups = [("x", group(rng.choices("ab", [chance, 1 - chance], k=8))) for chance in chances]
        accuracy = summarise(groups)["x"].accuracy
        covered += accuracy.low <= 0.3 <= accuracy.high
    assert 0.92 <= covered / 400 <= 0.98


def test_a_source_name_stays_text(capsys):
    print_summary(summarise([("[red]\x1b", group("ab")), ("y", [Grade(0, 0, "error")] * 2)]))
    printed = capsys.readouterr().out
    for expected in ("[red]\\x1b", "pass@2", "50.0 (", "all", "2 failed"):
        assert expected in printed
