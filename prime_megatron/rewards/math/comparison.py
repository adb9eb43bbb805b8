"""Whether an answer equals a ground truth: part by part, and with algebra only for formulas that need it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from prime_megatron.rewards.math import words
from prime_megatron.rewards.math.normalising import normalise
from prime_megatron.rewards.math.numbers import compact, compare_numbers, compare_times, plain_number
from prime_megatron.rewards.math.reading import (
    INEQUALITIES,
    WORD,
    Part,
    Reading,
    Side,
    elements,
    read,
    read_normalised,
    split,
)

_REMARK = re.compile(r"([^‹]*\d[^‹]*?),? (‹is›|‹when›|‹which›|‹attained›)(.*)")
_NAME = re.compile(r"(?![ei]$)(?:[a-zA-Z]+|\\gcd|\\gamma|\\lambda)'*(?:_\w|_\{.*\})? ?(?:\(.*\))?")


def compare(gold: str, answer: str, load_algebra: Callable[[], ModuleType]) -> bool:
    """Say whether the two are equal. `load_algebra` returns the module `equivalence`, which is slow to import."""
    if (verdict := compare_numbers(gold, answer)) is not None:  # most answers, which need no reading
        return verdict
    ours, theirs = _spelling(normalise(gold)), _spelling(normalise(answer))
    if not theirs or ours == theirs:
        return bool(theirs)
    if (verdict := compare_times(ours, theirs)) is not None:
        return verdict
    matcher = _Matcher(load_algebra)
    if matcher.readings(read(gold), read(answer)):
        return True
    # A ground truth does not hedge, so a remark on its value ("5 is the least", "5 when x = 1") can be left out.
    remark = _REMARK.fullmatch(normalise(gold))
    if not remark or not words.is_neutral(WORD.findall(remark[3])) or remark[2] in remark[3]:
        return False
    return matcher.readings(read_normalised(remark[1]), read(answer))


def normal_form(answer: str) -> str:
    """Return the same text for answers that differ only in their looks, or in how a rational number is written."""
    if len(answer) < 1000 and (number := plain_number(answer)) is not None:
        return str(number)
    parts, letter, _ = read(answer)
    return f"{letter} {','.join(map(_key, parts))}".strip()


def has_more_parts(gold: str, answer: str) -> bool:
    """Say whether the answer could be one of the ground truth's parts, or one element of its tuple."""
    ours, theirs = read(gold).parts, read(answer).parts
    if len(ours) == len(theirs) == 1:
        return bool(elements(ours[0][-1].text)) and not elements(theirs[0][-1].text)
    return len(ours) > len(theirs)


def _spelling(text: str) -> str:
    text = compact(WORD.sub(r"\1", text))
    return text.lower() if text.isalpha() else text


def _key(part: Part) -> str:
    number = plain_number(part[0].text) if len(part) == 1 and len(part[0].text) < 1000 else None
    key = "=".join(_spelling(side.text) for side in part) if number is None else str(number)
    return f"{key}%" if "percent" in part[-1].units else key


@dataclass(frozen=True)
class _Matcher:
    """Each method takes the ground truth's piece first, and the answer's second."""

    algebra: Callable[[], ModuleType]

    def readings(self, expected: Reading, given: Reading) -> bool:
        both_choose = expected.letter and given.letter
        if both_choose and (expected.letter != given.letter or not (expected.parts and given.parts)):
            return expected.letter == given.letter
        ours, theirs = (list(each.parts or [(Side(each.letter),)]) for each in (expected, given))
        if len(ours) != len(theirs):
            # A bare list is compared with a tuple in its order: x = 2, y = 3 is (2, 3).
            single, listed = sorted((expected, given), key=lambda reading: len(reading.parts))
            brackets, items = (len(single.parts) == 1 and elements(single.parts[0][-1].text)) or ("", [])
            names = [part[0] for part in listed.parts if part[1:]]
            if brackets == "()" and len(items) == len(listed.parts) and len(set(names)) == len(names):
                pairs = zip(map(read_normalised, items), (Reading((part,)) for part in listed.parts), strict=True)
                return not listed.is_set and all(self.readings(*pair) for pair in pairs)
            if len(single.parts) == 1 and len(listed.parts) <= 3 and not names:  # one value again: 3/4 or 0.75
                return all(self._parts(one, other) for one in ours for other in theirs)
            ours, theirs = (list({_key(part): part for part in parts}.values()) for parts in (ours, theirs))
        if len(ours) != len(theirs):
            return False
        for part in ours:
            match = next((other for other in theirs if other == part or self._parts(part, other)), None)
            if match is None:
                return False
            theirs.remove(match)
        return True

    def _parts(self, expected: Part, given: Part) -> bool:
        if len(expected) > 1 and len(given) > 1:
            ours, theirs = (_spelling(part[0].text).replace("{", "").replace("}", "") for part in (expected, given))
            if ours != theirs and ours.partition("_")[0] != theirs and theirs.partition("_")[0] != ours:  # x is x_1
                equations = (f"{part[0].text} = {part[-1].text}" for part in (expected, given))
                return self._is_chain(given[1:], False) and self._formulas(*equations)
            expected, given = expected[1:], given[1:]
        return self._sides(expected[-1], given[-1]) and self._is_chain(expected, True) and self._is_chain(given, False)

    def _is_chain(self, sides: Part, is_gold: bool) -> bool:
        """Say whether each side but the last only names or restates the last, as `x = 1 + 2 = 3` does."""
        last = sides[-1]
        for side in sides[:-1]:
            is_converted = side.units and last.units and side.units != last.units  # 2 hours = 120 minutes
            if _NAME.fullmatch(side.text) or is_converted or self._sides(side, last):
                continue
            if not side.text or side.text.startswith("‹") or len(split(side.text, INEQUALITIES)) > 1:
                return False
            if not self.algebra().states_value(side.text, last.text, is_gold):
                return False
        return True

    def _sides(self, expected: Side, given: Side) -> bool:
        (ours, our_units), (theirs, their_units) = expected, given
        if (our_units <= their_units or their_units <= our_units) and self._formulas(ours, theirs):
            return True
        # Where only one side has the sign, 50% is also 0.5, and 90° is also π/2.
        for unit, factor in (("percent", "/100"), ("degree", r"\cdot\pi/180")):
            if (unit in our_units) != (unit in their_units) and (unit == "percent" or r"\pi" in ours + theirs):
                if unit in our_units:
                    return self._formulas(f"({ours}){factor}", theirs)
                return self._formulas(ours, f"({theirs}){factor}")
        return False

    def _formulas(self, expected: str, given: str) -> bool:
        if _spelling(expected) == _spelling(given):
            return bool(given)
        for plainly in (compare_times, compare_numbers):
            if (verdict := plainly(expected, given)) is not None:
                return verdict
        ours, theirs = elements(expected), elements(given)
        if ours and theirs:
            pairs = zip(map(read_normalised, ours[1]), map(read_normalised, theirs[1]), strict=False)
            return (ours[0], len(ours[1])) == (theirs[0], len(theirs[1])) and all(self.readings(*p) for p in pairs)
        expected, given = (each.replace("‹degrees›", "") for each in (expected, given))
        # Algebra would take words for factors, so only the formulas between the same words are compared.
        our_pieces, their_pieces = WORD.split(expected), WORD.split(given)
        if not {"and", "or"}.issuperset(our_pieces[1::2] + their_pieces[1::2]):
            formulas = zip(our_pieces[::2], their_pieces[::2], strict=False)
            same_words = our_pieces[1::2] == their_pieces[1::2]
            return same_words and all(a == b or self._formulas(a.strip(), b.strip()) for a, b in formulas)
        return self.algebra().equivalent(expected, given)
