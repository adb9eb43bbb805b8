import pytest

from prime_megatron.rewards.step_statistics import ScoredSolution, summarise_scores


def solution(scores, label=None, acc=None, answer=None, source="a", problem=0):
    return ScoredSolution(
        source, problem, scores, [(1 + score) / 2 for score in scores if score is not None], label, acc, answer
    )


def test_f1_of_a_worked_case():
    """One of three first errors is found exactly, and one of two right solutions passes: 2 (1/3)(1/2) / (5/6)."""
    erroneous = [solution([0.9, -0.5, -0.9], 1), solution([-0.2, -0.8], 1), solution([0.9, 0.1], 1)]
    correct = [solution([0.8, 0.7], -1), solution([0.8, -0.1], -1)]
    summary = summarise_scores(
        [*erroneous, *correct, solution([0.5], -1, source="b"), solution([-1], 0, source="b")], 0
    )
    assert [summary[source]["f1"] for source in ("a", "b", "all")] == pytest.approx([0.4, 1, 0.7])
    assert summary["a"]["step_auc"] == pytest.approx(19 / 21)
    assert (summary["a"]["best_threshold"], summary["a"]["f1_at_best_threshold"]) == pytest.approx((-0.5, 0.8))
    assert "best_by_minimum" not in summary["a"]
    counts = [(summary[source]["erroneous_solutions"], summary[source]["correct_solutions"]) for source in ("a", "all")]
    assert counts == [(3, 2), (4, 3)]


def test_a_step_without_a_score_takes_no_part():
    labelled = [
        solution([0.9, None, -0.5], 2),
        solution([0.5, None], 1),
        solution([None, 0.7], -1),
        solution([None], -1),
    ]
    figures = summarise_scores(labelled, 0)["a"]
    assert (figures["erroneous_accuracy"], figures["correct_solutions"], figures["step_auc"]) == (0.5, 1, 1)
    figures = summarise_scores([solution([0.9, None], acc=1), solution([0.5, 0.5], acc=0)], 0)["a"]
    assert figures["best_by_minimum"] == figures["best_by_last_step"] == 1


def test_each_rule_chooses_its_own_solution():
    group = [
        solution([0.4, 0.4, 0.4, 0.4], acc=1, answer="7"),  # the highest minimum
        solution([0.2, 0.9], acc=0.5, answer="8"),  # the highest product
        solution([-0.9, 1.0], acc=0, answer="9"),  # the highest last step, and the commonest answer
        solution([-0.8], acc=0, answer="9"),
    ]
    figures = summarise_scores(group, 0)["a"]
    rules = ("best_by_minimum", "best_by_product", "best_by_last_step", "weighted_vote", "majority_vote", "pass_at_n")
    assert [figures[rule] for rule in rules] == [1, 0.5, 0, 1, 0, 1] and "f1" not in figures


def test_a_tie_is_a_draw_by_lot_and_no_answers_are_no_vote():
    figures = summarise_scores([solution([0.5], acc=1), solution([0.5], acc=0), solution([], acc=1)], 0)["a"]
    assert (figures["best_by_minimum"], figures["majority_vote"]) == (0.5, None)
