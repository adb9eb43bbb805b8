"""What may stand beside a value, and that no response is right for two different values.

These grade in the test's own process, which is quicker than the pool for so many.
"""

# ruff: noqa: SIM905 - lists of words are easier to read as text

import random
from itertools import combinations
from pathlib import Path

import pytest

from prime_megatron.rewards.math import equivalence
from prime_megatron.rewards.math.comparison import compare, has_more_parts, normal_form
from prime_megatron.rewards.math.extraction import gold_answer, marked_answer

LINES = (Path(__file__).parent / "beside_a_value.txt").read_text(encoding="utf-8").splitlines()


def algebra():
    return equivalence


def is_right(response, truth):
    gold = gold_answer(truth)
    answer = marked_answer(response, gold)
    return answer is not None and compare(gold, answer, algebra)


@pytest.mark.parametrize("line", [line for line in LINES if line and not line.startswith("#")])
def test_labelled_line(line):
    acc, answer, truth = line.split(" | ")
    is_whole = "Answer:" in answer or "####" in answer
    assert is_right(answer.replace(r"\N", "\n") if is_whole else rf"\boxed{{{answer}}}", truth) == int(acc)


@pytest.mark.parametrize(
    ("between", "is_list"),
    [
        (", and the other is ", True),
        (". Case 2 gives ", True),
        (", but that is wrong, so ", False),
        (". Wait: ", False),
    ],
)
def test_the_words_between_two_boxes_choose_one_reading(between, is_list):
    response = rf"We get \boxed{{5}}{between}\boxed{{-5}}."
    assert [is_right(response, truth) for truth in ("5, -5", "-5", "5")] == [is_list, not is_list, False]


# No two of a group are equal. Some are very near, and some are what others would come to as a sum or a product.
GROUPS = [
    ["0", "1", "2", "3", "5", "6", "23", "-3", "0.5", r"\frac{2}{3}", "2000"],
    ["3", "3 + 7^{-80}", "3 - 7^{-80}", r"\sqrt{9 + 10^{-60}}", "3.00001"],
    ["2", "2x", "x + 2", "x", r"2\pi", r"2\sqrt{2}"],
    ["(1, 2)", "(2, 1)", "[1, 2]", "[1, 2)", "(1, 2, 3)", r"\{1, 2\}"],
    ["A", "B", "C"],
]
LINKS = [
    *r"= \approx , ; \to \Rightarrow / : \pm \quad \ne < \cup".split(),
    *(rf"\text{{ {words} }}" for words in ("or", "and", "not", "is", "for", "in", "where", "to", "apples", "if", "of")),
    " ",
    "instead of",
    ", so it is",
]
BEFORE = ["", "", "", "x =", "the answer is", "she has", "about", r"\text{at least }", "(B)", r"\$"]
AFTER = ["", "", "", r"\text{ cm}", "apples", r"\text{ is wrong}", r"^\circ", r"\text{ for all } x", "rows", "."]
FRAMES = [
    r"\boxed{{{0} {1} {2}}}",
    "Answer: {0} {1} {2}",
    r"\boxed{{{0}}} {1} \boxed{{{2}}}",
    "\\boxed{{{0}}}\n#### {2}",
]


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group[1])
def test_no_response_is_right_for_two_different_values(group):
    for one, other in combinations(group, 2):
        assert not is_right(rf"\boxed{{{one}}}", other) and not is_right(rf"\boxed{{{other}}}", one)
    rng, accepted = random.Random(0), 0
    for _ in range(120):
        first, second = (f"{rng.choice(BEFORE)} {value} {rng.choice(AFTER)}" for value in rng.choices(group, k=2))
        response = rng.choice(FRAMES).format(first, rng.choice(LINKS), second)
        right_for = [value for value in group if is_right(response, value)]
        assert len(right_for) <= 1, (response, right_for)
        accepted += len(right_for)
    assert accepted >= 10  # or a grader that refuses everything would pass


def test_no_answer_raises():
    pieces = [
        *LINKS,
        *BEFORE,
        *AFTER,
        *r"( ) [ ] { } \{ \} \text \frac \sqrt ^ _ \ % 1 x e A \in | for \begin{pmatrix}".split(),
    ]
    rng = random.Random(0)
    for _ in range(300):
        answer, other = ("".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(2))
        assert isinstance(normal_form(answer), str) and not has_more_parts(answer, answer)
        assert not compare("12345", answer, algebra) and not compare(answer, "12345", algebra)
        assert compare(answer, other, algebra) in (True, False)
