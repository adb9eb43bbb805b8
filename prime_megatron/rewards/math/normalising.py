"""One spelling for the symbols of an answer. Both sides of a comparison pass through it."""

# ruff: noqa: SIM905 - lists of words are easier to read as text

import re
import unicodedata
from fractions import Fraction

from prime_megatron.data.boxes import box_content

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "⁄": "/", "°": r"^\circ ", "∅": r"\emptyset ", "∞": r"\infty ", "π": r"\pi ", "θ": r"\theta "}
    | {"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "±": r"\pm ", "∪": r"\cup ", "∩": r"\cap "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∈": r"\in ", "ℝ": r"\mathbb{R}", "℃": r"^\circ C", "℉": r"^\circ F"}
    | {"ℤ": r"\mathbb{Z}", "ℕ": r"\mathbb{N}", "≈": r"\approx ", "∀": r"\forall ", "√": r"\sqrt ", "∛": r"\sqrt[3]"}
    | {"’": "'", "、": ",", "。": ".", "或": " or ", "和": " and ", "✅": "", "✓": "", "✔": "", "\ufe0f": ""}
    | {part: r"\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", part).split("⁄")) for part in "¼½¾⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"}
)
_SIZES = [rf"\{size}{side}" for size in ("big", "Big", "bigg", "Bigg") for side in ("", "l", "r", "m")]
_SPELLINGS = (
    dict.fromkeys([*_SIZES, *r"\left \right \middle \displaystyle \textstyle \limits \! \,".split()], "")
    | dict.fromkeys(r"\$ \pounds \euro \yen \textdollar \texteuro \textsterling \rm \bf".split(), " ")
    | dict.fromkeys([*r"$ \( \) \[ \] ~ \; \: \quad \qquad".split(), "\\ "], " ")
    | dict.fromkeys(r"\textbf \textrm \textit \textnormal \textsf \mathrm \mathbf \mathit \mbox".split(), r"\text")
    | dict.fromkeys(r"\dfrac \tfrac \cfrac".split(), r"\frac")
    | dict.fromkeys(r"\dbinom \tbinom".split(), r"\binom")
    | dict.fromkeys(r"\leq \leqslant <=".split(), r"\le ")
    | dict.fromkeys(r"\geq \geqslant >=".split(), r"\ge ")
    | dict.fromkeys(r"\ldots \cdots".split(), r"\dots")
    | {"==": "=", r"\neq": r"\ne", " != ": r" \ne ", r"\lt": "<", r"\gt": ">", r"\varnothing": r"\emptyset", "%": r"\%"}
    | {r"\lbrace": r"\{", r"\rbrace": r"\}", r"\degree": r"^\circ", r"\textdegree": r"^\circ", r"\boldsymbol": r"\text"}
    | {r"\lor": " or ", r"\vee": " or ", r"\land": " and ", r"\wedge": " and ", r"\forall": " for all "}
)
_ARGUMENTS = {r"\frac": 2, r"\binom": 2, r"\sqrt": 1, r"\mathbb": 1, r"\pmod": 1}

_COMMAND = re.compile(r"\\[a-zA-Z]+|\\.|[<>=]=| != |[$~%]")
_POWER = re.compile(r"[⁺⁻⁰¹²³⁴-⁹]+")
_THOUSANDS = re.compile(r"(?<=\d)(?:,\\! ?|\{,\})(?=\d{3}(?!\d))")
_MIXED_NUMBER = re.compile(r"(?<![\d.^_/])(\d+) (\d+)/(\d+)(?![\d.])")
_REPEATING = re.compile(r"(?<![\d.])(\d{0,30})\.(\d{0,30})\\(?:overline|bar) ?(?:\{(\d{1,30})\}|(\d))")


def normalise(answer: str) -> str:
    """Return the answer as LaTeX without what changes only its looks: delimiters, sizes, spacing and currency."""
    if not answer.isascii():
        answer = _POWER.sub(lambda power: f"^{{{unicodedata.normalize('NFKC', power[0])}}}", answer)
        answer = unicodedata.normalize("NFKC", answer.translate(_SYMBOLS))
        answer = "".join(" " if unicodedata.category(c) == "Sc" and c != "$" else c for c in answer)
    answer = _THOUSANDS.sub("", " ".join(answer.split())).replace("{,}", ",")
    if r"\begin" not in answer:  # text that was escaped twice
        answer = answer.replace("\\\\", "\\")
    answer = " ".join(_COMMAND.sub(_respelt, answer).split())
    answer = _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", _with_braces(answer))
    return _REPEATING.sub(_as_fraction, answer).removesuffix(".").strip()


def _respelt(command: re.Match[str]) -> str:
    spelling = _SPELLINGS.get(command[0], command[0])
    if not spelling and command.string[command.end() : command.end() + 1].isalpha():
        return " "  # \pi\,r is not \pir
    return spelling


def _with_braces(answer: str) -> str:
    r"""Put braces around bare arguments, as in `\frac\pi7`, which the parser misreads."""
    for command in reversed(list(_COMMAND.finditer(answer))):
        at = command.end()
        if command[0] == r"\sqrt" and answer.startswith("[", at):
            at = answer.find("]", at) + 1 or at
        for _ in range(_ARGUMENTS.get(command[0], 0)):
            rest = answer[at:].lstrip()
            if rest.startswith("{"):
                length = box_content(rest, 0)[1]
                argument = rest[:length]
            else:
                length = _bare_length(rest, command[0])
                argument = f"{{{rest[:length]}}}"
            answer = answer[:at] + argument + rest[length:]
            at += len(argument)
    return answer


def _bare_length(text: str, command: str) -> int:
    """Return the length of the argument that starts `text`. Nobody who writes √12 or √(x+1) means one character."""
    if inner := _COMMAND.match(text):
        end = inner.end()
        for _ in range(_ARGUMENTS.get(inner[0], 0)):
            end = box_content(text, end)[1]
        return end
    if command not in (r"\sqrt", r"\pmod"):
        return 1
    if text.startswith("("):
        return box_content(text.replace("(", "{").replace(")", "}"), 0)[1]
    return len(text) - len(text.lstrip("0123456789.")) or 1


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, repeated = decimal[1], decimal[2], decimal[3] or decimal[4]
    value = (int(whole + fixed or 0) + Fraction(int(repeated), 10 ** len(repeated) - 1)) / 10 ** len(fixed)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
