"""Cutting a normalised answer into words and the pieces of its formulas."""

# ruff: noqa: SIM905 - lists of words are easier to read as text

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from prime_megatron.rewards.math import words

_PIECE = re.compile(
    r" ?(?:\\(?:begin|end)\{[a-zA-Z*]+\}|\\[a-zA-Z]+|\\."
    r"|(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)(?:\.\d+)?|\d*\.?\d+"  # 1,200 is a number, and 1,2,300 a list
    r"|[^\W\d_]+(?:'[a-z]+)?|.)"
)
_OPENING = ("(", "[", "{", r"\{", r"\langle", r"\begin")
_CLOSING = (")", "]", r"\}", r"\rangle", r"\end")
_FUNCTIONS = frozenset("sin cos tan cot csc arcsin arccos arctan sinh cosh tanh log ln exp pi gcd".split())
_LEFT_TO_THE_PARSER = ("sqrt", "inf", "infinity")
_OPERATORS = ("+", "*", "^", "_", "/", "-")
_MAX_DEPTH = 8


class Token(NamedTuple):
    """A word, or a number, letter, command, sign or whole bracketed group of a formula."""

    text: str
    spaced: bool = False
    """Whether a space stands before it."""
    is_word: bool = False
    in_text: bool = False
    r"""Whether it stood in `\text{}`."""


def tokenise(answer: str) -> list[Token]:
    r"""Return the answer's outermost tokens. What `\text{}` holds is among them."""
    tokens: list[Token] = []
    for token in _with_words(_unwrapped(answer)):
        if len(tokens) > 1 and tokens[-2].is_word:
            sign = tokens[-1].text
            if sign == "^" and token.text.strip("{-}").isdigit():  # a unit's power
                tokens.pop()
                continue
            if sign in ("/", r"\cdot") and (token.is_word or token.text in words.UNIT_LETTERS):
                tokens[-1], token = tokens[-1]._replace(text="/", is_word=True), token._replace(is_word=True)
            elif sign in ("-", ".", "'") and token.is_word and (sign != "." or len(tokens[-2].text) < 3):
                tokens.pop()  # non-negative; sq. ft; the farmers' market
        tokens.append(token)
    return tokens[:-1] if len(tokens) > 1 and tokens[-1].text in (".", ",", ";") else tokens


def joined(tokens: Sequence[Token]) -> str:
    return "".join(" " + token.text if token.spaced else token.text for token in tokens).strip()


def runs(tokens: Sequence[Token]) -> list[list[Token]]:
    """Group the tokens into formulas and runs of words, which alternate."""
    return [list(run) for _, run in groupby(tokens, lambda token: token.is_word)]


def as_words(tokens: Sequence[Token]) -> list[str]:
    """Return the words in lower case, with the commas and colons between them and a stand-in for each formula."""
    found: list[str] = []
    for stands_alone, run in groupby(tokens, lambda token: token.is_word or token.text in (",", ":")):
        if stands_alone:
            found += [token.text.lower() for token in run]
        else:
            found.append(words.NUMBER if joined(list(run))[:1].isdigit() else words.FORMULA)
    return found


def outermost(text: str) -> Iterator[Token]:
    """Yield the pieces of a formula, each bracketed group as one. Any bracket closes any other, as in `[0, 1)`."""
    held, opened = "", []
    for piece in _PIECE.findall(text):
        name = piece.strip() if len(piece) < 4 else piece.strip().partition("{")[0]
        if name in _OPENING:
            opened.append(name)
        elif name == "}":  # LaTeX's own braces always pair up, as in \text{A)}
            while opened and opened.pop() != "{":
                pass
        elif name in _CLOSING and opened and opened[-1] != "{":
            opened.pop()
        held += piece
        if not opened and held.strip():
            yield Token(held.strip(), held.startswith(" "))
            held = ""
    if held.strip():
        yield Token(held.strip(), held.startswith(" "))


def _unwrapped(text: str, in_text: bool = False, depth: int = 0) -> list[Token]:
    r"""Open `\text{}`, and the brackets, powers and fractions that hold only words: `(cm)`, `^{th}`, m over s."""
    tokens: list[Token] = []
    for token in outermost(text):
        before = tokens[-1].text if tokens else ""
        is_group = token.text[0] + token.text[-1] in ("{}", "()") and depth < _MAX_DEPTH
        if is_group and before == r"\text":
            tokens[-1:] = _spaced(_unwrapped(token.text[1:-1], True, depth + 1))
            continue
        if is_group and before != "_" and (in_text or r"\text" in token.text or token.spaced or before == "^"):
            inner = _unwrapped(token.text[1:-1], in_text, depth + 1)
            is_choice = joined(inner) in ("A", "C")  # and no unit
            if inner and not is_choice and all(each.is_word for each in _with_words([Token("1"), *_spaced(inner)])[1:]):
                if before in ("^", r"\frac"):
                    tokens.pop()
                tokens += _spaced(inner) + ([Token("/")] if before == r"\frac" else [])
                continue
        after_text = bool(tokens) and tokens[-1].in_text and not in_text
        tokens.append(token._replace(in_text=in_text, spaced=token.spaced or after_text))
    return tokens


def _spaced(tokens: list[Token]) -> list[Token]:
    return [token._replace(spaced=True) for token in tokens[:1]] + tokens[1:]


def _with_words(tokens: list[Token]) -> list[Token]:
    """Mark the words. Outside text, letters are a product of variables unless they look like a word or stand by one."""
    marked: list[Token] = []
    for token, following in zip(tokens, [*tokens[1:], Token("")], strict=False):
        text, before = token.text, marked[-1] if marked else Token("")
        is_factor = following.text in ("+", "_") or (following.text == "^" and not words.measures([text]))
        if text in _FUNCTIONS:
            token = token._replace(text=f"\\{text} ")
        elif text.lower() in ("and", "or", r"\&"):
            token = token._replace(text="or" if text.lower() == "or" else "and", is_word=True)
        elif text in _LEFT_TO_THE_PARSER or not text[0].isalpha():
            pass
        elif len(text) == 1:
            after_value = before.text[-1:].isalnum() or before.text.endswith(("}", ")"))
            is_unit = token.in_text and text in words.UNIT_LETTERS and after_value
            token = token._replace(is_word=is_unit or "\u4e00" <= text <= "\u9fff")
        elif is_factor and not token.in_text:
            token = token._replace(is_word=text.removesuffix("s") == "unit")
        elif token.in_text or text.lower() in words.BARE_UNITS:
            token = token._replace(is_word=True)
        elif before.text[-1:].isdigit() and not token.spaced:
            token = token._replace(is_word=len(text) > 3 and bool(words.measures([text])))
        elif before.text not in _OPERATORS or (len(marked) > 1 and marked[-2].is_word):
            token = token._replace(is_word=len(text) > 3 or words.is_known(text.lower()))
        marked.append(token)
    # A short word, such as "Mia" or "a", is one by its neighbour.
    for index in (*range(len(marked)), *reversed(range(len(marked)))):
        token, left, right = marked[index], marked[index - 1 : index], marked[index + 1 : index + 2]
        if token.is_word or not token.text.replace("'", "").isalpha() or token.text in _LEFT_TO_THE_PARSER:
            continue
        if len(token.text) > 1:
            is_word = not token.text.isupper() and any(map(_is_prose, left + right))
        else:
            is_word = token.text in "aAI" and any(_is_prose(each) and not words.is_verb(each.text) for each in right)
        if is_word and (token.spaced or not index):
            marked[index] = token._replace(is_word=True)
    return marked


def _is_prose(token: Token) -> bool:
    return token.is_word and token.text not in ("and", "or", "for", "where")
