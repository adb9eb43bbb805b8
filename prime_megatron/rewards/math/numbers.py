"""Plain numbers and times of day, which are compared without algebra."""

import re
from fractions import Fraction
from functools import lru_cache

MAX_ANSWER_CHARACTERS = 4000

DECIMAL_PLACES = 6
"""A decimal with this many places or more may be a rounded value, as in math-verify. A shorter one is exact."""
_DECIMAL_TOLERANCE = Fraction(1, 10**4)  # in proportion, since all tiny numbers round to the same
_FLOAT_TOLERANCE = Fraction(1, 10**12)  # in proportion, for the last digits of what a program printed

_DECIMAL = re.compile(
    r"(?P<digits>[-+]?(?:[1-9]\d{0,2}(?:[, ]\d{3})+(?:\.\d+)?|\d+\.?\d*|\.\d+))"
    r"(?:(?:[eE]|(?:\\times|\\cdot|\*|x)10\^[{(]?)(?P<power>[-+]?\d{1,3})[})]?)?",
    re.ASCII,
)
_FRACTION = re.compile(r"([-+]?)(?:\\frac\{(-?\d+)\}\{(-?\d+)\}|(\d+)/(\d+))", re.ASCII)
_TIME = re.compile(r"([01]?\d|2[0-4])(?::([0-5]\d))?(?:([ap])\.?m\.?)?", re.ASCII | re.IGNORECASE)
_LONG_DECIMAL = re.compile(rf"\.(\d{{{DECIMAL_PLACES},}})")
_SPACE = re.compile(r"(?<![\d,]) | (?!\d)|(?<=,) (?!\d{3})")


def compact(formula: str) -> str:
    """Remove spaces, except between digits (1 2 is not 12) and after a list's comma (1, 200 is not 1,200)."""
    return _SPACE.sub("", formula)


@lru_cache(maxsize=4096)
def plain_number(formula: str) -> Fraction | None:
    text = compact(formula)
    if len(text) > MAX_ANSWER_CHARACTERS:
        return None
    if decimal := _DECIMAL.fullmatch(text):
        digits = decimal["digits"].replace(",", "").replace(" ", "")
        return Fraction(digits) * Fraction(10) ** int(decimal["power"] or 0)
    if fraction := _FRACTION.fullmatch(text):
        numerator, denominator = (int(part) for part in fraction.groups()[1:] if part)
        return Fraction(-numerator if fraction[1] == "-" else numerator, denominator) if denominator else None
    return None


def last_place(*formulas: str) -> Fraction:
    """Return the size of the last place of the shortest decimal that may be rounded, or 0 if there is none."""
    places = [len(digits) for formula in formulas for digits in _LONG_DECIMAL.findall(formula)]
    return Fraction(1, 10 ** min(places)) if places else Fraction(0)


def is_rounding(gap: Fraction, size: Fraction, place: Fraction) -> bool:
    """Say whether a value of that size, written as a decimal that ends at `place`, may be off by `gap`."""
    is_float_error = 0 < place <= _FLOAT_TOLERANCE and gap <= _FLOAT_TOLERANCE * size
    return is_float_error or (gap < place and gap <= _DECIMAL_TOLERANCE * size)


def compare_numbers(gold: str, answer: str) -> bool | None:
    """Compare two plain numbers, or return None."""
    expected, given = plain_number(gold), plain_number(answer)
    if expected is None or given is None:
        return None
    return expected == given or is_rounding(abs(expected - given), abs(expected), last_place(gold, answer))


def compare_times(gold: str, answer: str) -> bool | None:
    """Compare two times of day, or return None. As ratios, 1:05 and 2:10 would be equal.

    An answer may add the a.m. or p.m. that the ground truth lacks.
    """
    expected, given = _time(gold), _time(answer)
    if expected and given:
        return expected[:2] == given[:2] and expected[2] in ("", given[2])
    cannot_be_a_ratio = any(time and (time[2] or time[1].startswith("0")) for time in (expected, given))
    return False if cannot_be_a_ratio else None


def _time(text: str) -> tuple[int, str, str] | None:
    time = _TIME.fullmatch(text.replace(" ", ""))
    if not time or not (time[2] or time[3]):
        return None
    return int(time[1]), time[2] or "00", (time[3] or "").lower()
