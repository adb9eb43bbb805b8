"""From an answer's text to its parts, each without the words that may stand beside a value."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from prime_megatron.rewards.math import words
from prime_megatron.rewards.math.normalising import normalise
from prime_megatron.rewards.math.tokens import Token, as_words, joined, outermost, runs, tokenise

OR, AND = r" \lor ", r" \land "
INEQUALITIES = frozenset(("<", ">", r"\le", r"\ge", r"\ne"))
_SEPARATORS = (",", ";", "and", "or")
_EQUALS = ("=", r"\approx", r"\in")
_ASIDES = ("is", "are", "when", "where", "for", "with", "which", "at", "achieved", "attained")
_CONCLUDING = (r"\therefore", r"\Rightarrow", r"\implies")
_MAX_SIGNS = 4

_DEGREES = re.compile(r"\^ ?(?:\{ ?\\circ ?\}|\\circ)(?: ?([CF])\b)?")
_CHOICE = re.compile(r"\( ?([A-E]) ?\)|([A-E])(?:[.):]|$)")


class Side(NamedTuple):
    """A value, or one side of an equation."""

    formulas: tuple[str, ...]
    words: tuple[str, ...] = ()
    """Empty for a plain value. Otherwise the words that could not be dropped, with a stand-in for each formula."""
    units: frozenset[str] = frozenset()
    is_approximate: bool = False
    r"""Whether `\approx` stands before it."""


class Part(NamedTuple):
    """One value of a list, as the sides of `x = 1/2 = 0.5`. Most have one side."""

    sides: tuple[Side, ...]
    conditions: frozenset[str] = frozenset()
    r"""What was said of its variables, such as `k \in \mathbb{Z}`."""


class Reading(NamedTuple):
    parts: tuple[Part, ...]
    text: str
    """The normalised answer, without `\\text`."""
    letter: str = ""
    """Of a multiple-choice option. The parts are then the option's value, if that is given."""
    is_set: bool = False
    """Whether the parts stood in braces or had "or" between them, and so are no tuple."""


@lru_cache(maxsize=4096)
def read(answer: str, is_gold: bool = False) -> Reading:
    """Read an answer. A ground truth is trusted not to hedge, so `is_gold` also drops a remark after its value."""
    text = normalise(answer).replace(" m/s", r" \text{m/s}")
    if "mod" not in text:
        text = text.replace(r"\equiv", "=")
    text, degrees = _DEGREES.subn(lambda sign: rf"\text{{ {sign[1]}}}" if sign[1] else "", text)
    tokens = tokenise(text)
    text = joined(tokens)
    if tokens and tokens[0].text in _CONCLUDING:
        tokens = tokens[1:]
    tokens = _without_statement(tokens)
    letter, tokens = _without_choice(tokens, is_gold)
    if is_gold:
        tokens = _without_remark(tokens)
    names = [token for token in tokens[:-1] if token.text in _EQUALS]
    members = set_members(tokens[-1].text) if len(tokens) == 1 or (names and tokens[-2] is names[-1]) else None
    if members is not None:
        tokens = members or [Token(r"\emptyset")]
    parts = _parts(tokens, frozenset(["degree"] if degrees else []))
    return Reading(tuple(parts), text, letter, members is not None or any(token.text == "or" for token in tokens))


def set_members(formula: str) -> list[Token] | None:
    """Return the tokens inside the braces of a set that lists its members."""
    for opening, closing in ((r"\{", r"\}"), ("{", "}")):
        if formula.startswith(opening) and formula.endswith(closing):
            tokens = tokenise(formula[len(opening) : -len(closing)].replace(",", ", "))
            return None if any(token.text in ("|", r"\mid", ":") for token in tokens[1:]) else tokens
    return None


def elements(formula: str) -> tuple[str, list[str]] | None:
    """Return the brackets and the elements of a tuple, an interval, a matrix, or a ratio of three or more terms."""
    tokens = list(outermost(formula))
    if len(terms := _split(tokens, (":",))) > 2:
        return "::", [joined(term) for _, term in terms]
    if len(tokens) != 1:
        return None
    if formula.startswith((r"\begin{pmatrix}", r"\begin{bmatrix}")):
        inside = formula.partition("}")[2].rpartition(r"\end")[0]
        rows = [row for row in inside.split("\\\\") if row.strip()]
        return "()", [f"({row.replace('&', ',')})" if "&" in row else row for row in rows]
    formula = formula.replace(r"\langle", "(").replace(r"\rangle", ")")
    if formula[0] not in "([" or formula[-1] not in ")]":
        return None
    items = [joined(item) for _, item in _split(list(outermost(formula[1:-1].replace(",", ", "))), (",", ";"))]
    if len(items) < 2:
        return None
    return formula[0] + formula[-1] if len(items) == 2 else "()", items


def _split(tokens: Sequence[Token], separators: Collection[str]) -> list[tuple[str, list[Token]]]:
    """Return each stretch of tokens with the separator before it. Of `, and` the last counts."""
    stretches: list[tuple[str, list[Token]]] = [("", [])]
    for token in tokens:
        if token.text not in separators:
            stretches[-1][1].append(token)
        elif stretches[-1][0] == "," and not stretches[-1][1]:
            stretches[-1] = token.text, []
        else:
            stretches.append((token.text, []))
    return stretches


def _without_statement(tokens: list[Token]) -> list[Token]:
    """Drop the words that only lead up to the value, such as "So the total is"."""
    ends = [index for index, token in enumerate(tokens[:-1]) if token.is_word or token.text in (":", ",")]
    for index in ends[: words.MAX_WORDS]:
        lead, after = as_words(tokens[: index + 1]), tokens[index + 1]
        opens_value = not (after.is_word or after.text in (*_SEPARATORS, *_EQUALS, ":", "."))
        if (opens_value or lead[-2:] == ["answer", "is"]) and words.may_precede(lead):
            return tokens[index + 1 :]
    return tokens


def _without_choice(tokens: list[Token], is_gold: bool) -> tuple[str, list[Token]]:
    """Split `(C) 12` or `12 (C)` into the letter and the value."""
    if len(tokens) > 1 and tokens[-1].spaced and tokens[-1].text.startswith("(") and _CHOICE.fullmatch(tokens[-1].text):
        tokens = [tokens[-1], tokens[0]._replace(spaced=True), *tokens[1:-1]]
    for length in (2, 1):
        choice, rest = _CHOICE.fullmatch(joined(tokens[:length])), tokens[length:]
        if choice and (not rest or rest[0].spaced or rest[0].text[0].isdigit()):
            break
    else:
        return "", tokens
    letter, said = choice[1] or choice[2], as_words(rest)
    if said[:1] in (["is"], ["are"]) and words.may_follow(said):
        return letter, []
    names_another = any(_CHOICE.fullmatch(token.text) for token in rest)
    is_variable = joined(tokens[:length]) == letter
    goes_on = bool(rest) and (is_variable or rest[0].text in (*_SEPARATORS, "/", "="))
    if names_another or goes_on or not (is_gold or words.is_option(said)):
        return "", tokens
    return letter, rest


def _without_remark(tokens: list[Token]) -> list[Token]:
    """Drop a remark such as "when x = 2" or "is the answer". One that sets cases apart is part of the value."""
    for index, token in enumerate(tokens):
        if token.is_word and token.text in _ASIDES:
            value, remark = tokens[:index], as_words(tokens[index + 1 :])
            has_value = any(each.text == "=" or any(map(str.isdigit, each.text)) for each in value)
            sets_cases_apart = token.text in remark or not words.is_name(remark)
            if has_value and not sets_cases_apart and not words.is_domain([token.text, *remark]):
                return value[:-1] if value[-1].text == "," else value
            break
    return tokens


def _parts(tokens: list[Token], units: frozenset[str]) -> Iterator[Part]:
    texts = {token.text for token in tokens}
    if {",", ";"} <= texts and not any(token.is_word for token in tokens):  # x = 1, y = 2; x = 3, y = 4
        tokens = tokenise(", ".join(f"({joined(group)})" for _, group in _split(tokens, (";",))))
    values: list[tuple[str, list[Token], set[str]]] = []
    in_domain = False
    for separator, stretch in _split(tokens, _SEPARATORS) if tokens else []:
        start = _domain_start(stretch, is_first=not values, in_domain=in_domain)
        in_domain = start < len(stretch)
        if start or not stretch:
            values.append((separator, stretch[:start], set()))
        values[-1][2].update(joined(run).strip("()") for run in runs(stretch[start:]) if not run[0].is_word)
    separators = {separator for separator, _, _ in values[1:]}
    is_condition = any(token.text in INEQUALITIES for _, stretch, _ in values for token in stretch)
    variables = {frozenset(token.text for token in stretch if token.text.isalpha()) for _, stretch, _ in values}
    if is_condition and separators <= {"and", "or"} and ("or" in separators or (separators and len(variables) == 1)):
        signs = {"": "", "and": AND, "or": OR}
        yield Part((Side(("".join(signs[separator] + joined(stretch) for separator, stretch, _ in values),)),))
        return
    for _, stretch, conditions in values:
        if len(values) > 1:
            stretch = _without_label(_without_statement(stretch))
        for signed in _with_each_sign(stretch):
            yield Part(tuple(_sides(signed, units)), frozenset(conditions))


def _domain_start(tokens: list[Token], is_first: bool, in_domain: bool) -> int:
    r"""Return where "for all x" or `k \in \mathbb{Z}` starts in a list's item, or the item's length."""
    for index, token in enumerate(tokens):
        clause = tokens[index:]
        if token.is_word and token.text in ("for", "where", "with") and len(clause) > 1:
            opens = bool(index) or not is_first
        elif index:
            opens = len(clause) == 1 and token.text.startswith("(") and r"\in" in token.text and token.text[1].isalpha()
        else:
            opens = not is_first and (in_domain or r"\in\mathbb" in joined(clause).replace(" ", ""))
        if opens and words.is_domain(as_words(clause)) and all(each.text != "=" for each in clause):
            return index
    return len(tokens)


def _without_label(tokens: list[Token]) -> list[Token]:
    """Drop the label of a list's item, as in "Paolo: 18"."""
    (_, label), *rest = _split(tokens, (":",))
    is_label = len(rest) == 1 and label and label[0].is_word and words.is_name(as_words(label))
    return rest[0][1] if is_label else tokens


def _with_each_sign(tokens: list[Token]) -> Iterator[list[Token]]:
    r"""Yield the values that `\pm` stands for. Several are independent, unless `\mp` ties them together."""
    template = "\0".join(token.text for token in tokens)
    count = template.count(r"\pm") - template.count(r"\pmod")
    if not 0 < count <= _MAX_SIGNS or r"\pmod" in template:
        yield tokens
        return
    for signs in (["+"] * count, ["-"] * count) if r"\mp" in template else product("+-", repeat=count):
        signed = template.replace(r"\mp", "-" if signs[0] == "+" else "+")
        for sign in signs:
            signed = signed.replace(r"\pm", sign, 1)
        yield [token._replace(text=text) for token, text in zip(tokens, signed.split("\0"), strict=True)]


def _sides(tokens: list[Token], units: frozenset[str]) -> Iterator[Side]:
    stretches = _split(tokens, _EQUALS)
    for index, (sign, stretch) in enumerate(stretches):
        said = as_words(stretch)
        is_left_side = index == 0 and len(stretches) > 1
        if is_left_side and (not stretch or (_is_label(stretch) and words.is_name(said))):
            continue  # a label, as in "Area = 12"
        if said[:1] in (["about"], ["approximately"]) and len(said) > 1:
            stretch, sign = stretch[1:], r"\approx"
        yield _side(stretch, units)._replace(is_approximate=sign == r"\approx")


def _is_label(tokens: list[Token]) -> bool:
    return any(token.is_word for token in tokens) and tokens[0].text.isalpha()


def _side(tokens: list[Token], units: frozenset[str]) -> Side:
    stretches = runs(tokens)
    if stretches and not tokens[0].is_word:
        value, after = stretches[0], as_words(tokens[len(stretches[0]) :])
        if len(value) > 1 and value[-1].text == r"\%":
            value, after = value[:-1], ["percent", *after]
        if words.may_follow(after, is_singular=joined(value) == "1" or value[0].text == r"\frac"):
            return Side((joined(value),), units=units | words.measures(after))
    formulas = tuple(joined(run) for run in stretches if not run[0].is_word)
    said = [word for run in stretches for word in (as_words(run) if run[0].is_word else [words.FORMULA])]
    return Side(formulas, tuple(said) or ("",))
