"""Model-labelled pairs of (answer, ground truth). math-verify alone accepts many of the unequal ones."""

import pytest

from prime_megatron.rewards import compute_score
from tests.rewards.support import boxed

EQUAL = [
    ("0.333333", r"\frac13"),
    ("1.414214", r"\sqrt2"),
    ("x=5", "5"),
    ("5", "x=5"),
    (r"5 \text{ cm}^2", "5"),
    (r"5\,\mathrm{cm^2}", "5"),
    ("5 meters", "5"),
    (r"1,000 \text{ miles}", "1000"),
    (r"30\text{ degrees}", r"30^\circ"),
    (r"50\%", "0.5"),
    (r"\$1,\!000", "1{,}000"),
    ("C", r"\text{(C)}"),
    ("2, 1", "1, 2"),
    (r"x = 1 \text{ or } x = 2", "1,2"),
    (r"1\pm\sqrt2", r"1+\sqrt2, 1-\sqrt2"),
    ("(x+1)^2", "x^2+2x+1"),
    ("3+4i", "4i + 3"),
    ("2m", "m+m"),
    ("2(3)", "6"),
    (r"\log_2(8)", "3"),
    (r"1\frac{1}{2}", "1.5"),
    ("10^{-7}", 1e-7),
    (r"1.5\times10^{-9}", "0.0000000015"),
    (r"\frac{1}{3^{60}}", "3^{-60}"),
    (r"\sqrt2\sqrt3-\sqrt6", "0"),
    (r"\begin{pmatrix}1/2\\2\end{pmatrix}", r"\begin{pmatrix} \frac12 \\ 2 \end{pmatrix}"),
    ("1<x<2", "(1,2)"),
    ("(1,200)", "(1, 200)"),
    ("[0.5, 2)", r"[\frac12, 2.0)"),
    (r"(-\infty,1)\cup(2,\infty)", r"(2,\infty)\cup(-\infty,1)"),
    ("52_8", "52_{8}"),
    ("{1, 2}", "{2, 1}"),
]
UNEQUAL = [
    ("0.0000001", "0.0000002"),
    ("0", "0.0000001"),
    ("10^{-20}", "0"),
    (r"0.00001\%", r"0.00002\%"),
    ("(1,10^{-20})", "(1,10^{-21})"),
    (r"\{0.0000001,1\}", r"\{0.0000002,1\}"),
    ("x=3^{-60}", "3^{-61}"),
    (r"\pi x+10^{-20}", r"\pi x"),
    ("5.0000001", "5"),
    ("3.14", r"\pi"),
    ("2^{100}+1", "2^{100}"),
    (r"3\text{ or }5", "5"),
    (r"3 \text{ or 5}", "3"),
    (r"3 \text{ million}", "3"),
    (r"4:30 \text{ p.m.}", r"4:30 \text{ a.m.}"),
    (r"\text{perhaps 5, perhaps 7}", "7"),
    ("2t", "2"),
    ("2 ab", "2"),
    ("1 2", "3"),
    ("2(3)", "5"),
    ("1, 200", "1200"),
    ("52_8", "52_9"),
    ("east", "seat"),
    ("y=5", "x=5"),
    ("x>5", "5"),
    ("(1, 2)", "(1, 2, 3)"),
    ("[1, 2)", "[1, 2]"),
    (r"\frac{1}{0}", r"\frac{2}{0}"),
]


@pytest.mark.parametrize(("answer", "truth"), EQUAL + UNEQUAL)
def test_pair(answer, truth):
    result = compute_score("math", boxed(answer), truth)
    assert (result["status"], result["acc"]) == ("graded", (answer, truth) in EQUAL)
