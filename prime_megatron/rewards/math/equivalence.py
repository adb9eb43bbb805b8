"""Equivalence of two formulas: math-verify's verdict, unless they provably differ. Runs only in a grading process."""

import logging
import re
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from math_verify.grader import is_assignment_relation, is_equation

from prime_megatron.rewards.math.numbers import DECIMAL_PLACES, is_rounding, last_place

# Its time limits are off, because the pool keeps them, and it would warn of that.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Its removal of units would also turn 2t, 2ab and "2 \text{ million}" into 2.
_NORMALIZATION = replace(LatexExtractionConfig().normalization_config, units=False)
_EXTRACTION = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=_NORMALIZATION)]
_DIGITS = 20
_MAX_DIGITS = 1000  # to which terms may cancel before their sum is taken for one that may be 0
_TINY = 1e-10

_BASE = re.compile(r"\d_\{?(\d+)\}?$")
_SET_BUILDER = re.compile(r"\\\{ ?[a-zA-Z] ?(?:\\in ?\\mathbb\{R\} ?)?(?:\||\\mid|:)(.+)\\\}")
_PRODUCT = re.compile(r"(?<![_^\d])(\d+) ?(?=\()")
# As programs print numbers. 2e-1 is a formula.
_E_NOTATION = re.compile(r"(?<![\w.])(?=\d+\.|\d+[eE](?:[-+]\d\d|\d))([\d.]+)[eE]([-+]?)0*(\d+)\b")
_IMAGINARY_UNIT = re.compile(r"(?<=\d)i\b")
_DIGITS_APART = re.compile(r"\d \d")


def equivalent(gold: str, answer: str) -> bool:
    expected, given = _parse(gold), _parse(answer)
    if isinstance(expected, sympy.Set) or isinstance(given, sympy.Set):
        expected, given = (_solution_set(side) if _is_inequality(side) else side for side in (expected, given))
    if expected is None or given is None or is_equation(expected) != is_equation(given):
        return False
    if len({base[1] for side in (gold, answer) if (base := _BASE.search(side))}) > 1:  # it ignores the 8 of 52_8
        return False
    # Asked first because it is far quicker than the simplification with which math-verify rejects an answer.
    place = last_place(gold, answer)
    if (verdict := _compare_values(expected, given, place)) is not None:
        return verdict
    if _parts_differ(expected, given, place):
        return False
    return verify(expected, given, float_rounding=DECIMAL_PLACES, allow_set_relation_comp=True, timeout_seconds=None)


def states_value(left: str, right: str, is_gold: bool) -> bool:
    """Say whether `left = right`, whose sides are not equivalent, gives the value of a quantity, as `a + b = 5` does.

    `3 = 11` is false, and `2x = 10` and `x^2 - 1 = 0` are yet to be solved. A ground truth such as `x^2 + y^2 = 1` is
    the answer as a whole.
    """
    quantity, value = _parse(left), _parse(right)
    if not isinstance(quantity, sympy.Basic | sympy.MatrixBase):  # a name such as \angle ABC
        return not left[0].isdigit()
    variables = quantity.free_symbols
    if variables == getattr(value, "free_symbols", set()):
        return quantity.has(sympy.core.function.AppliedUndef)
    if not isinstance(quantity, sympy.Expr):
        return isinstance(quantity, sympy.Tuple | sympy.Interval)
    if is_gold:
        return is_assignment_relation(sympy.Eq(quantity, 0, evaluate=False))
    if len(variables) == 1 and not quantity.is_Symbol and quantity.is_polynomial():
        return value != 0 and sympy.degree(quantity.doit(), *variables) > 1
    return True


@lru_cache(maxsize=4096)
def _parse(formula: str) -> Any:
    """Return the whole formula as a sympy object, or as math-verify's text for it if it cannot be parsed."""
    if builder := _SET_BUILDER.fullmatch(formula):
        return _solutions(builder[1])
    if "‹or›" in formula or "‹and›" in formula:
        return _solutions(formula)
    if _DIGITS_APART.search(formula):  # it reads "1 2" and "1(2)" as mixed numbers, equal to 3
        return None
    formula = _E_NOTATION.sub(r"\1\\times 10^{\2\3}", _PRODUCT.sub(r"\1\\cdot", formula))
    # It takes variables for complex only if an i stands apart, and a real i is unequal to a complex one.
    formula = _IMAGINARY_UNIT.sub(" i", formula).replace("‹", r"\text{").replace("›", "}")
    parsed = parse(rf"\boxed{{{formula}}}", _EXTRACTION, extraction_mode="first_match", parsing_timeout=None)
    return parsed[0] if parsed else None


def _solutions(condition: str) -> Any:
    """Return the set of the values that satisfy inequalities or equations joined by "or" and "and"."""
    relations = [[_parse(part.strip()) for part in each.split("‹and›")] for each in condition.split("‹or›")]
    alternatives = [list(map(_solution_set, each)) for each in relations]
    if any(part is None for parts in alternatives for part in parts):
        return None
    if len({str(symbol) for each in relations for relation in each for symbol in relation.free_symbols}) > 1:
        return None
    return sympy.Union(*(sympy.Intersection(*parts) for parts in alternatives))


def _is_inequality(value: Any) -> bool:
    kinds = sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge, sympy.Ne
    return isinstance(value, sympy.logic.boolalg.Boolean) and value.has(*kinds)


def _solution_set(relation: Any) -> Any:
    if not isinstance(relation, sympy.core.relational.Relational | sympy.And) or len(relation.free_symbols) != 1:
        return None
    parts = relation.args if isinstance(relation, sympy.And) else [relation]
    try:
        return sympy.Intersection(*(part.doit().as_set() for part in parts))
    except (NotImplementedError, TypeError, ValueError):
        return None


def _compare_values(expected: Any, given: Any, place: Fraction) -> bool | None:
    """Say whether two formulas are equal, if their values at one point settle it."""
    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in (expected, given)):
        return None
    symbols = expected.free_symbols | given.free_symbols
    names = sorted(set(map(str, symbols)))
    point = {symbol: sympy.Rational(37 + 11 * names.index(str(symbol)) ** 2, 53) for symbol in symbols}
    point |= {each: sympy.Rational(str(each)) for each in expected.atoms(sympy.Float) | given.atoms(sympy.Float)}
    try:
        first, second = (side.xreplace(point).doit() for side in (expected, given))
        # Equal terms cancel exactly, so that 3 + 7^-80 is told from 3.
        difference, size = first - second, abs(first.evalf(_DIGITS))
        limit = _MAX_DIGITS // 10 if names else _MAX_DIGITS  # a factorial of a fraction is slow to compute
        gap = abs(difference.evalf(_DIGITS, maxn=limit, strict=True))
        if 0 < gap < _TINY * (1 + size):  # it may be rounding noise, which changes with the precision
            finer = abs(difference.evalf(2 * _DIGITS, maxn=limit, strict=True))
            if abs(gap - finer) > _TINY * finer:
                return None
        if not (size.is_finite and gap.is_finite):
            return None
        if gap and not is_rounding(gap, size, place):
            return False
    except Exception:  # noqa: BLE001 - sympy raises errors of every kind on formulas that have no numeric value
        return None
    return None if symbols else True


def _constants(value: Any) -> list[Any]:
    """Return the numbers of a tuple, set, interval or matrix, and those that a variable is equated or compared with."""
    if isinstance(value, sympy.MatrixBase):
        parts = list(value)
    elif isinstance(value, sympy.Tuple | sympy.Set | sympy.And | sympy.Or):
        parts = list(value.args)
    elif isinstance(value, sympy.core.relational.Relational):
        parts = list(value.args) if any(side.is_Symbol for side in value.args) else []
    else:
        return [value] if isinstance(value, sympy.Expr) and not value.free_symbols else []
    return [constant for part in parts for constant in _constants(part)]


def _parts_differ(expected: Any, given: Any, place: Fraction) -> bool:
    """math-verify compares the numbers inside a compound formula with an absolute tolerance."""
    ours, theirs = _constants(expected), _constants(given)
    if len(ours) != len(theirs):
        return False
    return any(all(_compare_values(one, other, place) is False for other in theirs) for one in ours)


# The parser builds its tables on first use, which belongs to start-up and not to the first answer's time limit.
equivalent(r"\frac{\sqrt{2}}{2} + x", r"x + \frac{1}{\sqrt{2}}")
