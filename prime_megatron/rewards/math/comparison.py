"""Whether an answer equals a ground truth: part by part, and with algebra only for formulas that need it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NoReturn

from prime_megatron.rewards.math import words
from prime_megatron.rewards.math.numbers import compact, compare_numbers, compare_times, plain_number
from prime_megatron.rewards.math.reading import INEQUALITIES, Part, Reading, Side, elements, read, set_members
from prime_megatron.rewards.math.tokens import outermost, tokenise

_MAX_DEPTH = 8
_MAX_RESTATEMENTS = 3
_NAMING_COMMANDS = (
    *(r"\angle", r"\triangle", r"\overline", r"\vec", r"\hat", r"\bar", r"\mathbb", r"\mathcal", r"\Pr", r"\gcd"),
    *(r"\alpha", r"\beta", r"\gamma", r"\delta", r"\theta", r"\lambda", r"\mu", r"\phi", r"\omega", r"\Delta"),
)


@dataclass(frozen=True)
class Algebra:
    """The questions that take sympy, which equivalence.py answers."""

    equivalent: Callable[[str, str], bool]
    is_close: Callable[[str, str], bool]
    states_value: Callable[[str, str, bool], bool]


class _NeedsAlgebra(Exception):
    pass


def _needs_algebra(*_: object) -> NoReturn:
    raise _NeedsAlgebra


def compare_plainly(gold: str, answer: str) -> bool | None:
    """Say whether the two are equal, if their text or exact arithmetic settles it. Return None if it takes algebra."""
    try:
        return compare(gold, answer, Algebra(_needs_algebra, _needs_algebra, _needs_algebra))
    except _NeedsAlgebra:
        return None


def compare(gold: str, answer: str, algebra: Algebra) -> bool:
    if (verdict := compare_numbers(gold, answer)) is not None:  # most answers, which need no reading
        return verdict
    given = read(answer)
    readings = dict.fromkeys((read(gold), read(gold, is_gold=True)))
    return any(_Comparison(algebra).readings(expected, given) for expected in readings)


def normal_form(answer: str) -> str:
    """Return the same text for answers that differ only in their looks, or in how a rational number is written."""
    if len(answer) < 1000 and (number := plain_number(answer)) is not None:
        return str(number)
    reading = read(answer)
    sides = [side for part in reading.parts for side in part.sides]
    if reading.letter or reading.is_set or len(sides) != 1 or sides[0].words or "percent" in sides[0].units:
        return _folded(reading.text)
    (formula,) = sides[0].formulas
    number = plain_number(formula) if len(formula) < 1000 else None
    return _folded(formula) if number is None else str(number)


def has_more_parts(gold: str, answer: str) -> bool:
    """Say whether the answer could be one of the ground truth's parts, or one element of its tuple."""
    ours, theirs = read(gold).parts, read(answer).parts
    if len(ours) == len(theirs) == 1:
        our_items, their_items = (any(map(elements, parts[0].sides[-1].formulas)) for parts in (ours, theirs))
        return our_items and not their_items
    return len(ours) > len(theirs)


def _folded(text: str) -> str:
    text = compact(text)
    return text.lower() if text.isalpha() else text


def _has_signs(formula: str, signs: frozenset[str]) -> bool:
    return any(token.text in signs for token in outermost(formula))


def _is_name(side: Side) -> bool:
    r"""Say whether it is one symbol, such as `x`, `S_{\min}`, `f(2)` or `\angle ABC`, or a tuple of them."""
    if side.words:
        return False
    if listed := elements(side.formulas[0]):
        return all(_is_name(Side((element,))) for element in listed[1])
    previous = ""
    for token in outermost(side.formulas[0]):
        is_index = previous == "_" or (token.text[0] in "({[" and previous.isalpha())
        if not (is_index or token.text.isalpha() or token.text in ("_", "'", *_NAMING_COMMANDS)):
            return False
        previous = token.text.removeprefix("\\")
    return bool(previous) and side.formulas[0] not in ("e", "i")


def _stated_words(formula: str) -> set[str]:
    r"""Return the words in a formula's brackets, which algebra would take for factors: `0 (\text{or 1})` for 0."""
    texts = (
        after.partition("}")[0].strip("{ ")
        for before, after in pairwise(formula.split(r"\text"))
        if before[-2:] != "_{"
    )
    return {text.lower() for text in texts if len(text) > 1 and text not in ("or", "and") and not text[0].isdigit()}


def _conflict(ours: frozenset[str], theirs: frozenset[str]) -> bool:
    """One side may say less than the other, but nothing else."""
    return not (ours <= theirs or theirs <= ours)


def _conditions(part: Part) -> tuple[frozenset[str], frozenset[str]]:
    """Return the sets of numbers that its variables are said to be in, and the bounds that they are said to have."""
    sets = frozenset(after[:1] for each in part.conditions for after in each.split(r"\mathbb{")[1:])
    return sets, frozenset(compact(each) for each in part.conditions if _has_signs(each, INEQUALITIES))


@dataclass(frozen=True)
class _Comparison:
    """Each method takes the ground truth's piece first, and the answer's second."""

    algebra: Algebra
    depth: int = 0

    def readings(self, expected: Reading, given: Reading) -> bool:
        if not given.text or _folded(expected.text) == _folded(given.text):
            return bool(given.text)
        if (verdict := compare_times(expected.text, given.text)) is not None:
            return verdict
        both_choose = expected.letter and given.letter
        if both_choose and (expected.letter != given.letter or not (expected.parts and given.parts)):
            return expected.letter == given.letter
        ours, theirs = (each.parts or (Part((Side((each.letter,)),)),) for each in (expected, given))
        if len(ours) == len(theirs) == 1:
            return self._parts(ours[0], theirs[0])
        if (paired := self._with_tuple(expected, given)) is not None:
            return paired
        if len(ours) != len(theirs):
            ours, theirs = self._distinct(ours), self._distinct(theirs)
        if len(ours) != len(theirs):
            return self._as_one_set(expected, given)
        unmatched = list(theirs)
        for part in ours:
            match = next((other for other in unmatched if other == part or self._parts(part, other)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _distinct(self, parts: Sequence[Part]) -> tuple[Part, ...]:
        """Drop the parts that repeat an earlier one, as in "3/4 or 0.75"."""
        kept: list[Part] = []
        for part in dict.fromkeys(parts):
            if len(parts) > _MAX_RESTATEMENTS or not any(self._parts(earlier, part) for earlier in kept):
                kept.append(part)
        return tuple(kept)

    def _with_tuple(self, expected: Reading, given: Reading) -> bool | None:
        """Compare a bare list with a tuple, in their order: `x = 2, y = 3` is `(2, 3)`. None if they are not that."""
        single, listed = sorted((expected, given), key=lambda reading: len(reading.parts))
        if len(single.parts) != 1 or single.parts[0].sides[-1].words:
            return None
        brackets, items = elements(single.parts[0].sides[-1].formulas[0]) or ("", [])
        if brackets != "()" or len(items) != len(listed.parts):
            return None
        names = [part.sides[0] for part in listed.parts if len(part.sides) > 1]
        if listed.is_set or len(set(names)) < len(names):  # x = 2, x = 3 are two values of one unknown
            return False
        pairs = zip(map(read, items), (Reading((part,), "?") for part in listed.parts), strict=True)
        return all(self._deeper(*(pair if single is expected else pair[::-1])) for pair in pairs)

    def _as_one_set(self, expected: Reading, given: Reading) -> bool:
        r"""Compare a set that lists its members with one that is computed, such as `\{1\} \cup \{2\}`."""
        single, listed = sorted((expected, given), key=lambda reading: len(reading.parts))
        is_computed = len(single.parts) == 1 and any(sign in single.text for sign in (r"\cup", r"\cap", r"\setminus"))
        return is_computed and listed.is_set and self.algebra.equivalent(expected.text, given.text)

    def _deeper(self, expected: Reading, given: Reading) -> bool:
        return self.depth < _MAX_DEPTH and _Comparison(self.algebra, self.depth + 1).readings(expected, given)

    def _parts(self, expected: Part, given: Part) -> bool:
        if any(map(_conflict, _conditions(expected), _conditions(given))):
            return False
        ours, theirs = self._exact_sides(expected.sides), self._exact_sides(given.sides)
        if not (ours and theirs):
            return False
        if len(ours) > 2 and set(ours[:-1]) == set(theirs[:-1]):  # x = y = 1 is y = x = 1
            theirs = (*ours[:-1], theirs[-1])
        if len(ours) > 1 and len(theirs) > 1 and not self._same_name(ours[0], theirs[0]):
            if any(side.words for side in ours + theirs):
                return len(ours) == len(theirs) and all(map(self._sides, ours, theirs))
            if not self._is_chain(theirs[1:], False):
                return False
            if _is_name(ours[0]) and _is_name(theirs[0]) and self._sides(ours[-1], theirs[-1]):
                return False  # y = 5 for x = 5
            equations = (f"{sides[0].formulas[0]} = {sides[-1].formulas[0]}" for sides in (ours, theirs))
            return self.algebra.equivalent(*equations)
        if len(ours) > 1 and len(theirs) > 1:
            ours, theirs = ours[1:], theirs[1:]
        return self._sides(ours[-1], theirs[-1]) and self._is_chain(ours, True) and self._is_chain(theirs, False)

    def _exact_sides(self, sides: Sequence[Side]) -> tuple[Side, ...]:
        r"""Drop a closing `\approx 1.41` that follows the exact value. Return nothing if it is not near that value."""
        if len(sides) < 2 or not sides[-1].is_approximate or _is_name(sides[-2]):
            return tuple(sides)
        exact, rounded = sides[-2:]
        if exact.words or rounded.words:
            return ()
        percent = "/100" if "percent" in rounded.units - exact.units else ""
        if not self.algebra.is_close(exact.formulas[0], rounded.formulas[0] + percent):
            return ()
        return (*sides[:-2], exact)

    def _same_name(self, expected: Side, given: Side) -> bool:
        """`x` is also `x_1`, and `S` is `S_{min}`."""
        if expected.words or given.words:
            return self._sides(expected, given)
        ours, theirs = (compact(side.formulas[0]).replace("{", "").replace("}", "") for side in (expected, given))
        is_indexed = ours.startswith(f"{theirs}_") or theirs.startswith(f"{ours}_")
        return ours == theirs or (is_indexed and _is_name(expected) and _is_name(given))

    def _is_chain(self, sides: Sequence[Side], is_gold: bool) -> bool:
        """Say whether each side but the last only names or restates the last, as `x = 1 + 2 = 3` does."""
        last = sides[-1]
        for side in sides[:-1]:
            if _is_name(side):
                continue
            if side.words or last.words or _has_signs(side.formulas[0], INEQUALITIES):
                return False
            if side.units and last.units and side.units != last.units:  # 2 hours = 120 minutes
                continue
            if not (self._sides(side, last) or self.algebra.states_value(side.formulas[0], last.formulas[0], is_gold)):
                return False
        return True

    def _sides(self, expected: Side, given: Side) -> bool:
        if expected.words or given.words:
            if _spelt(expected) == _spelt(given):
                return bool(_spelt(given))
            return expected.words == given.words and all(map(self._formulas, expected.formulas, given.formulas))
        (ours,), (theirs,) = expected.formulas, given.formulas
        if not _conflict(expected.units, given.units) and self._formulas(ours, theirs):
            return True
        # Where only one side has the sign, 50% is also 0.5, and 90° is also π/2.
        for unit, factor in (("percent", "/100"), ("degree", r"\cdot\pi/180")):
            if unit == "degree" and r"\pi" not in ours + theirs:
                continue
            if unit in expected.units - given.units:
                return self._formulas(f"({ours}){factor}", theirs)
            if unit in given.units - expected.units:
                return self._formulas(ours, f"({theirs}){factor}")
        return False

    def _formulas(self, expected: str, given: str) -> bool:
        if _folded(expected) == _folded(given):
            return True
        if (verdict := compare_times(expected, given)) is not None:
            return verdict
        if (verdict := compare_numbers(expected, given)) is not None:
            return verdict
        our_items, their_items = elements(expected), elements(given)
        if our_items and their_items:
            if our_items[0] != their_items[0] or len(our_items[1]) != len(their_items[1]):
                return False
            return all(map(self._deeper, map(read, our_items[1]), map(read, their_items[1])))
        if all(len(tokenise(each)) == 1 and set_members(each) is not None for each in (expected, given)):
            return self._deeper(read(expected), read(given))
        if _stated_words(expected) != _stated_words(given):
            return False
        return self.algebra.equivalent(expected, given)


def _spelt(side: Side) -> str:
    """Return the side as one text without spaces, so that `\\text{AB}` is `AB`."""
    formulas = iter(side.formulas)
    pieces = [next(formulas) if word == words.FORMULA else word for word in side.words] or side.formulas
    return _folded(" ".join(pieces))
