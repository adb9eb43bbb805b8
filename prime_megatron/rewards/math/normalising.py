"""One spelling for the symbols of an answer. Both sides of a comparison pass through it."""

# ruff: noqa: SIM905 - lists of words are easier to read as text

import re
import unicodedata
from fractions import Fraction

from prime_megatron.rewards.math import words

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "⁄": "/", "°": r"^\circ ", "∅": r"\emptyset ", "∞": r"\infty ", "π": r"\pi ", "θ": r"\theta "}
    | {"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "±": r"\pm ", "∪": r"\cup ", "∩": r"\cap "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∈": r"\in ", "ℝ": r"\mathbb{R}", "℃": r"^\circ C", "℉": r"^\circ F"}
    | {"≈": r"\approx ", "√": r"\sqrt ", "∛": r"\sqrt[3]", "’": "'", "✅": "", "‹": "<", "›": ">"}
    | {part: r"\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", part).split("⁄")) for part in "¼½¾⅓⅔⅕⅙⅛⅜⅝⅞"}
)
_SIZES = [rf"\{size}{side}" for size in ("big", "Big", "bigg", "Bigg") for side in ("", "l", "r")]
_SPELLINGS = (
    dict.fromkeys([*_SIZES, *r"\left \right \middle \displaystyle \textstyle \therefore \! \,".split()], "")
    | dict.fromkeys([*r"$ \$ \pounds \euro \yen \textdollar \( \) \[ \] ~ \; \: \quad \qquad".split(), "\\ "], " ")
    | dict.fromkeys(r"\textbf \textrm \textit \textnormal \mathrm \mathbf \mathit \mbox".split(), r"\text")
    | {r"\dfrac": r"\frac", r"\tfrac": r"\frac", r"\cfrac": r"\frac", r"\dbinom": r"\binom", r"\neq": r"\ne"}
    | {r"\leq": r"\le", r"\leqslant": r"\le", "<=": r"\le ", r"\geq": r"\ge", r"\geqslant": r"\ge", ">=": r"\ge "}
    | {r"\varnothing": r"\emptyset", r"\degree": r"^\circ", r"\lor": " or ", r"\land": " and ", r"\forall": " for all "}
    | {r"\langle": "(", r"\rangle": ")", r"\&": " and ", "%": r"\text{ percent}", r"\%": r"\text{ percent}"}
)
_FUNCTIONS = frozenset("sin cos tan cot arcsin arccos arctan log ln exp pi".split())

_COMMAND = re.compile(r"\\[a-zA-Z]+|\\.|[<>]=|[$~%]")
_POWER = re.compile(r"[⁺⁻⁰¹²³⁴-⁹]+")
_THOUSANDS = re.compile(r"(?<=\d)(?:,\\! ?|\{,\})(?=\d{3}(?!\d))")
_MIXED_NUMBER = re.compile(r"(?<![\d.^_/])(\d+) (\d+)/(\d+)(?![\d.])")
_REPEATING = re.compile(r"(?<![\d.])(\d{0,30})\.(\d{0,30})\\(?:overline|bar) ?(?:\{(\d{1,30})\}|(\d))")
_ARGUMENT = r" ?(\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-zA-Z]++(?!\{)|\w)"
_TWO_ARGUMENTS = re.compile(rf"(\\frac|\\binom)(?![a-zA-Z]{{3}}){_ARGUMENT}{_ARGUMENT}")
_ROOT = re.compile(r"(\\sqrt(?:\[\w+\])?) ?(\d*\.?\d+|\([^()]*\)|\\[a-zA-Z]++(?!\{))")
_DEGREES = re.compile(r"\^ ?(?:\{ ?\\circ ?\}|\\circ)(?: ?([CF])\b)?")
_TEXT = re.compile(r"\\text ?\{((?:[^{}]|\{[^{}]*\})*)\}")
_LETTERS = re.compile(r"(?<![\\‹a-zA-Z])[^\W\d_]+(?:(?<=[a-z]{3})-[a-z]{3,}|'[a-z]+)*")
_BARE_UNIT = re.compile(
    r"(?:(?<=[\d}])|(?<=\d\^\{)) ?((?:[ckm]m|kg|ft|lbs?|oz|mph|sq|st|nd|rd|th|m/s)(?:/[hs])?)\b(?! ?[-+_])"
)
_PHRASE = re.compile(
    r"(?<![\\\w^_+*/‹'])(?<![+*/] |\w-|\w\{)"  # not in a command, its argument or a formula
    r"[a-zA-Z][a-zA-Z']*+(?:(?:,? |-)[a-zA-Z][a-zA-Z']*+)*(?! ?[+_›])"
)


def normalise(answer: str) -> str:
    """Return the answer as LaTeX without delimiters, sizes, spacing or currency, and with each word as `‹word›`."""
    if not answer.isascii():
        answer = _POWER.sub(lambda power: f"^{{{unicodedata.normalize('NFKC', power[0])}}}", answer)
        answer = unicodedata.normalize("NFKC", answer.translate(_SYMBOLS))
        answer = "".join(" " if unicodedata.category(c) == "Sc" else c for c in answer)
    answer = _THOUSANDS.sub("", " ".join(answer.split())).replace("{,}", ",")
    if r"\begin" not in answer:  # text that was escaped twice
        answer = answer.replace("\\\\", "\\")
    answer = " ".join(_COMMAND.sub(_respelt, answer).split())
    # The parser misreads arguments without braces, as in \frac\pi7. Nobody means one digit by √12.
    answer = _TWO_ARGUMENTS.sub(lambda found: found[1] + _braced(found[2]) + _braced(found[3]), answer)
    answer = _ROOT.sub(r"\1{\2}", _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", answer))
    answer = _DEGREES.sub(r"\\text{ degrees \1}", _REPEATING.sub(_as_fraction, answer))
    answer = _TEXT.sub(_marked_text, _BARE_UNIT.sub(r"\\text{ \1}", answer))
    return " ".join(_PHRASE.sub(_marked_phrase, answer).split()).rstrip(".,; ")


def _respelt(command: re.Match[str]) -> str:
    spelling = _SPELLINGS.get(command[0], command[0])
    is_before_letter = command.string[command.end() : command.end() + 1].isalpha()
    return " " if is_before_letter and not spelling else spelling  # \pi\,r is not \pir


def _braced(argument: str) -> str:
    return argument if argument.startswith("{") else f"{{{argument}}}"


def _marked(letters: re.Match[str], single_letters: str) -> str:
    if letters[0] in _FUNCTIONS:
        return f"\\{letters[0]} "
    is_word = len(letters[0]) > 1 or letters[0] in single_letters or letters[0] >= "\u4e00"
    return f"‹{letters[0].lower()}›" if is_word else letters[0]


def _marked_text(text: re.Match[str]) -> str:
    """Mark the words in text. A single letter there is a variable or a choice, unless it is a unit's symbol."""
    symbols = "amgshlLJWNVKF" + ("C" if "degrees" in text.string else "")
    if text.string[: text.start()].endswith(("_", "_{")):  # a subscript is part of a name
        return f"{{{text[1]}}}" if text.string[text.start() - 1] == "_" else text[1]
    return " " + _LETTERS.sub(lambda letters: _marked(letters, symbols), text[1].replace(r"\text", "")) + " "


def _marked_phrase(phrase: re.Match[str]) -> str:
    """Mark the words outside text, where letters are a product of variables unless some of them look like a word."""
    found = [word.lower() for word in _LETTERS.findall(phrase[0]) if len(word) > 1 and word not in ("sqrt", "infinity")]
    if not any(len(word) > 3 or words.is_known(word) or word in _FUNCTIONS for word in found):
        return phrase[0]
    return _LETTERS.sub(lambda letters: _marked(letters, "aI" if len(found) > 1 else ""), phrase[0])


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, repeated = decimal[1], decimal[2], decimal[3] or decimal[4]
    value = (int(whole + fixed or 0) + Fraction(int(repeated), 10 ** len(repeated) - 1)) / 10 ** len(fixed)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
