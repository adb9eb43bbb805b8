from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prime_megatron.rewards.math.comparison import normal_form
from prime_megatron.rewards.math.extraction import gold_answer, last_number, marked_answer
from prime_megatron.rewards.math.numbers import compare_numbers

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
prose = st.text("abc xyz 0123.,{}$\n", max_size=40)
formulas = st.recursive(
    st.sampled_from(["1", "x+2", r"\pi", r"\{", r"\}", r"a\\b"]),
    lambda inner: st.tuples(inner, inner).map(lambda pair: rf"\frac{{{pair[0]}}}{{{pair[1]}}}"),
    max_leaves=8,
)
marks = st.sampled_from(["\\boxed{%s}", "\nAnswer: %s\n", "\n**Final Answer:** $%s$.\n", "\n#### %s\n"])


@seeded
@given(prose, formulas, prose)
def test_a_box_gives_its_content_whatever_surrounds_it(before, formula, after):
    assert marked_answer(f"{before}\\boxed{{{formula}}}{after}") == formula


@seeded
@given(st.lists(st.tuples(prose, marks, st.integers()), min_size=1, max_size=4), prose)
def test_the_last_mark_wins_whatever_its_kind(parts, after):
    response = "".join(f"{text} Then " + mark % number for text, mark, number in parts) + after
    assert normal_form(marked_answer(response)) == str(parts[-1][2])


@seeded
@given(formulas, st.data())
def test_a_box_cut_short_is_no_answer_and_hides_earlier_ones(formula, data):
    cut = data.draw(st.integers(0, len(formula)))
    assert marked_answer("\\boxed{7} or rather \\boxed{" + formula[:cut]) is None


@seeded
@given(prose)
def test_unmarked_text_has_no_answer(text):
    assert marked_answer(text) is None


@seeded
@given(st.lists(st.sampled_from(["\\boxed", "####", "Answer:", "\\[", "$", "\\frac", "e", *"{}\n 01/,.-%*\\٣"])))
def test_no_text_raises(pieces):
    text = "".join(pieces)
    for answer in filter(None, (marked_answer(text), last_number(text))):
        assert compare_numbers("12345", answer) in (False, None)
        assert normal_form(answer) is not None


@seeded
@given(prose, st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "{}.0"]))
def test_last_number(before, number, style):
    assert normal_form(last_number(f"{before} makes {style.format(number)} apples.")) == str(number)


@seeded
@given(st.fractions(), st.fractions())
def test_fractions_compare_exactly(one, other):
    assert compare_numbers(str(one), rf"\frac{{{2 * one.numerator}}}{{{2 * one.denominator}}}") is True
    assert compare_numbers(str(one), str(other)) is (one == other)
    assert compare_numbers(str(one), str(one + Fraction(1, 10**30))) is False


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("Answer: **42**", "42"),
        ("So my answer: 42 apples.", "42 apples"),
        ("Answer: She has $18 left.", "She has $18 left"),
        ("**Final Answer**: The final answer is $\\frac12$. I hope it is correct.", "The final answer is $\\frac12$"),
        ("### Answer:\n\\[\nx^2\n\\]", "\\[\nx^2\n\\]"),
        ("Answer: $\\boxed 5$", "5"),
        ("\\boxed{5}\n#### Check\nIt works.", "5"),
        ("\\boxed{5}. To check the answer: put in 3.", "5"),
        ("Answer: 12 or 13", "12 or 13"),
        ("Answer: negative 5", "negative 5"),
        ("Answer: 5 million", "5 million"),
        ("#### 1. Setting up\nLet x be", None),
        ("\\boxed{5}\nAnswer:", None),
        ("\\boxed{" + "1" * 5000 + "}", None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_marked_answer(response, answer):
    assert marked_answer(response) == answer


@pytest.mark.parametrize(("text", "number"), [("10-4", "4"), ("is -$4.50.", "-$4.50"), ("1,2", "2"), ("none", None)])
def test_last_number_in_context(text, number):
    assert last_number(text) == number


def test_forms_of_ground_truth():
    truths = [7, 2.5, " x ", "5 + 4 = 9\n#### 9", "so \\boxed{3}.", ["1", "2"]]
    assert list(map(gold_answer, truths)) == ["7", "2.5", "x", "9", "3", "1, 2"]


def test_equal_numbers_share_a_vote():
    assert len(set(map(normal_form, ["0.5", "1/2", r"\dfrac{2}{4}", r"\frac12", "$ .50$", "It is 0.5 cm"]))) == 1
    assert normal_form("1 1/2") != normal_form("11/2")
