"""From an answer's text to its parts, each without the words that may stand beside a value."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from prime_megatron.rewards.math import words
from prime_megatron.rewards.math.normalising import normalise

INEQUALITIES = ("<", ">", r"\le", r"\ge", r"\ne")
WORD = re.compile(r"‹([^›]*)›")
_OPENING, _CLOSING = ("(", "[", "{", r"\{", r"\begin"), (")", "]", "}", r"\}", r"\end")
# 1,200 is one number, and 1,2,300 is a list.
_TOKEN = re.compile(r"‹[^›]*›|\\[a-zA-Z]+|\\.|(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)|.")
_CHOICE = re.compile(r"\( ?([A-E]) ?\)|\b([A-E])(?:[.)]|$|(?= ‹is›))")
_STATEMENT = re.compile(r"[›:,] (?=[^‹=:,.])(?!\\in\b|\\approx)|‹answer› ‹is› ")
_DOMAIN = re.compile(
    r"(?:,? ‹(?:for|where|with)› |, (?=[a-z] ?\\in ?\\mathbb)| \((?=[a-z] ?\\in))"
    r"[^=]+?(?=$|,? ‹(?:and|or)› [^‹]*=)"  # up to the end, or to the next equation
)
# A value, then only words and what joins the words of a unit: m/s^2, (cm), ^{th}.
_UNIT = re.compile(
    r"([^‹]+?) ?((?:\^|\\frac)?[{(]? ?‹[^›]*›(?:‹[^›]*›|[ /(){}.']|\\cdot|\^\{?-?\d|(?<=/)[a-z])*)"
    r"|([\d.,]+) ([mgsLA])"
)


class Side(NamedTuple):
    """A value, or one side of an equation."""

    text: str
    """A formula. It holds the words that could not be dropped."""
    units: frozenset[str] = frozenset()
    """Its units of measurement, and the conditions on its variables."""


Part = tuple[Side, ...]
"""One value of a list, as the sides of `x = 1/2 = 0.5`. Most have one side."""


class Reading(NamedTuple):
    parts: tuple[Part, ...]
    letter: str = ""
    """The letter of a multiple-choice option. The parts are then the option's value, if that is given."""
    is_set: bool = False
    """Whether the parts stood in braces or had "or" between them, and so are no tuple."""


@lru_cache(maxsize=4096)
def read(answer: str) -> Reading:
    return read_normalised(normalise(answer))


def read_normalised(text: str) -> Reading:
    letter, text = _without_choice(_without_statement(text))
    if "mod" not in text:
        text = text.replace(r"\equiv", "=")
    conditions: set[str] = set()
    for domain in _DOMAIN.findall(text):
        if words.is_domain(WORD.findall(domain)) and not any(item[:1].isdigit() for item in split(domain, [","])):
            text = text.replace(domain, "", 1)
            conditions.update(_conditions(domain))
    members = _members(split(text, ("=", r"\in"))[-1])
    items = _items(text if members is None else members or r"\emptyset") if text else []
    parts = [tuple(_sides(signed, frozenset(conditions))) for item in items for signed in _with_each_sign(item)]
    return Reading(tuple(parts), letter, members is not None or "‹or›" in text)


def split(text: str, separators: Collection[str]) -> list[str]:
    """Split a formula at the separators outside its brackets. Any bracket closes any other, as in `[0, 1)`."""
    pieces, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth = max(0, depth + (token in _OPENING) - (token in _CLOSING))
        if not depth and token in separators:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces]


def elements(formula: str) -> tuple[str, list[str]] | None:
    """Return the brackets and the elements of a tuple, an interval, a matrix, or a ratio of three or more terms."""
    if len(terms := split(formula, [":"])) > 2:
        return "::", terms
    if formula.startswith((r"\begin{pmatrix}", r"\begin{bmatrix}")) and formula.count("matrix}") == 2:
        inside, _, end = formula.partition("}")[2].rpartition(r"\end")
        rows = [f"({row.replace('&', ',')})" if "&" in row else row.strip() for row in inside.split("\\\\")]
        return ("()", list(filter(None, rows))) if end.endswith("matrix}") else None
    if not (formula.startswith(("(", "[")) and _is_one_group(formula)):
        return None
    items = split(formula[1:-1].replace(",", ", "), (",", ";"))
    return None if len(items) < 2 else (formula[0] + formula[-1] if len(items) == 2 else "()", items)


def _is_one_group(formula: str) -> bool:
    return split(formula, _CLOSING)[1:] == [""]


def _members(formula: str) -> str | None:
    """Return what stands between the braces of a set that lists its members."""
    if not (formula.startswith(("{", r"\{")) and _is_one_group(formula)):
        return None
    inside = formula.removeprefix("\\")[1:-1].removesuffix("\\").replace(",", ", ").strip()
    return inside if len(split(inside, ("|", r"\mid", ":"))) == 1 else None


def _without_statement(text: str) -> str:
    """Drop the words that only lead up to the value, such as "So the total is"."""
    for end in _STATEMENT.finditer(text[:300]):
        lead = text[: end.end()]
        starts_with_value = not lead.startswith("‹") and not lead[:1].isalpha()
        if WORD.search(lead) and not starts_with_value and "=" not in lead and words.may_precede(WORD.findall(lead)):
            return text[end.end() :]
    return text


def _without_choice(text: str) -> tuple[str, str]:
    """Split `(C) 12` or `12 (C)` into the letter and the value."""
    choice = _CHOICE.match(text) or (text[-4:-2] == " (" and _CHOICE.fullmatch(text[-3:]))
    if not choice:
        return "", text
    letter, rest = choice[1] or choice[2], text.replace(choice[0], "", 1).strip()
    if rest.startswith("‹is›"):
        return (letter, "") if words.may_follow(WORD.findall(rest)) else ("", text)
    is_option = words.is_option(WORD.findall(rest)) and not _CHOICE.search(rest) and not rest.startswith(("/", ","))
    return (letter, rest) if is_option else ("", text)


def _conditions(domain: str) -> Iterator[str]:
    """Yield the sets of numbers that a domain names, and the bounds that it gives."""
    yield from (after[:1] for after in domain.replace("{", "").replace(" ", "").split(r"\mathbb")[1:])
    yield from (each.replace(" ", "") for each in WORD.split(domain)[::2] if len(split(each, INEQUALITIES)) > 1)


def _items(text: str) -> list[str]:
    """Split a list. Inequalities that "or" or "and" joins are one condition, and stay together."""
    if len(split(text, INEQUALITIES)) > 1:
        return split(text.replace(", ‹", " ‹"), (",", ";"))
    if len(groups := split(text, [";"])) > 1 and len(split(groups[0], [","])) > 1:  # x = 1, y = 2; x = 3, y = 4
        return [f"({group})" for group in groups]
    items = [item for item in split(text, (",", ";", "‹and›", "‹or›")) if item]
    return (
        [_without_statement(item.replace("› :", "› =").replace("›:", "› =")) for item in items] if items[1:] else [text]
    )


def _with_each_sign(item: str) -> Iterator[str]:
    r"""Yield the values that `\pm` stands for. Several are independent, unless `\mp` ties them together."""
    count = item.count(r"\pm")
    if count > 4 or r"\pmod" in item:
        count = 0
    for signs in ("+" * count, "-" * count) if r"\mp" in item and count else product("+-", repeat=count):
        signed = item.replace(r"\mp", "-" if "+" in signs else "+") if count else item
        for sign in signs:
            signed = signed.replace(r"\pm", sign, 1)
        yield signed


def _sides(item: str, conditions: frozenset[str]) -> Iterator[Side]:
    if len(split(item, ("‹or›", "‹and›"))) > 1:  # a condition, such as x < 1 or x = 2
        yield Side(item)
        return
    exact, *rounded = split(item, [r"\approx"])
    if len(rounded) == 1 and exact and not split(exact, "=")[-1].isalnum():  # √2 ≈ 1.41 is √2, but x ≈ 1.41 is 1.41
        item = exact
    sides = split(item, ("=", r"\in", r"\approx"))
    if sides[1:] and (not sides[0] or (sides[0].startswith("‹") and words.is_label(WORD.findall(sides[0])))):
        del sides[0]
    for side in sides:
        unit = _UNIT.fullmatch(side)
        after = (WORD.findall(unit[2]) if unit[2] else [unit[4].lower()]) if unit else []
        is_singular = side.startswith(("1 ", r"\frac"))
        is_outside_brackets = unit and len(split(f"{unit[1]};", ";")) > 1
        if unit and is_outside_brackets and words.may_follow(after, is_singular):
            yield Side(unit[1] or unit[3], conditions | words.units(after))
        else:
            yield Side(side, conditions)
