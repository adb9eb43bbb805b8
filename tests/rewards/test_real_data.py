"""The verifiers against people's solutions. `pytest -s` shows the figures."""

import json
import os
from pathlib import Path

import pytest

from prime_megatron.rewards import compute_score
from prime_megatron.rewards.math.comparison import normal_form
from tests.rewards.support import boxed, fenced, require_sandbox

FOLDER = os.environ.get("PRIME_MEGATRON_TEST_DATA")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FOLDER, reason="PRIME_MEGATRON_TEST_DATA is not set")]


def rows(name):
    with (Path(FOLDER) / f"{name}.jsonl").open() as file:
        return [json.loads(line) for line in file]


@pytest.mark.parametrize(("name", "column", "count"), [("math500", "solution", 500), ("gsm8k_test", "answer", 1319)])
def test_solutions_match_their_own_answers_and_not_their_neighbours(name, column, count):
    pairs = [(row[column], row["answer"].rpartition("####")[2].strip()) for row in rows(name)]
    assert len(pairs) == count
    assert [answer for solution, answer in pairs if compute_score(name, solution, answer)["acc"] != 1] == []
    for index, (solution, answer) in enumerate(pairs):
        for _, other in (pairs[index - 1], pairs[(index + 1) % count]):
            if normal_form(other.removeprefix("x=")) != normal_form(answer.removeprefix("x=")):
                result = compute_score(name, solution, other)
                assert (result["acc"], result["status"]) == (0, "graded"), (answer, other)


def test_agreement_with_another_grader():
    agreed = [
        compute_score("math", response, row["gt"])["acc"] == score
        for row in rows("math_graded_responses")
        for response, score in zip(row["response"], row["score"], strict=True)
    ]
    print(f"agreed on {sum(agreed)} of {len(agreed)}")
    assert sum(agreed) >= 0.99 * len(agreed)


def test_answers_that_are_hard_to_verify():
    problems = json.loads((Path(FOLDER) / "hardverify_math.json").read_text(encoding="utf-8"))
    right, wrong = (
        [row["id"] for row in problems if compute_score("math", boxed(row[column]), row["ground_truth"])["acc"]]
        for column in ("fn_output", "tn_output")
    )
    print(f"{len(right)} right and {len(wrong)} wrong answers of {len(problems)} pass")
    assert len(right) >= 178 and wrong == [52]  # that row's "wrong" answer is the ground truth in another order


@pytest.mark.parametrize("name", ["apps", "leetcode"])
def test_problems_accept_one_of_their_first_three_solutions(name):
    require_sandbox()
    accepted = []
    for row in rows(name):
        if name == "apps":
            solutions, tests = json.loads(row["solutions"])[:3], row["input_output"]
        else:
            solutions = [row["completion"]]
            tests = {"test": row["test"], "entry_point": row["entry_point"], "preamble": row["prompt"]}
        accepted.append(any(compute_score(name, fenced(code), tests)["acc"] == 1 for code in solutions))
    print(f"{name}: {sum(accepted)} of {len(accepted)} accepted")
    assert sum(accepted) >= 0.9 * len(accepted)
