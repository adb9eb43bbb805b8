"""Finding the answer in a math response, and the comparisons that need no algebra."""

import math
import re
from fractions import Fraction
from typing import Any

MAX_ANSWER_CHARACTERS = 4000

DECIMAL_PLACES = 6
"""A decimal stands for a value that it matches to this many places, as in math-verify..."""
DECIMAL_TOLERANCE = 1e-4
"""...if it is also this close in proportion, since all tiny numbers match to six places."""

_MARK = re.compile(
    r"(?P<box>\\(?:boxed|fbox|framebox)(?![a-zA-Z]))"
    r"|(?P<hashes>(?<!#)####(?!#))"
    r"|(?P<line>^[ \t>#*_-]{0,12}(?:the )?(?:final )?answer[*_]{0,2} ?[:：])"
    r"|(?P<aside>\banswer[*_]{0,2} ?[:：])",
    re.IGNORECASE | re.MULTILINE,
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE_ARGUMENT = re.compile(r"[^$\n]*")
_LINE = re.compile(r"[\s*_]*(\\\[.*?\\\]|\$\$.*?\$\$|[^\n]*)", re.DOTALL)
_HEADING = re.compile(r"[ \t*_]*(?:\d+[.)][ \t*_]+)?[^\W\d_]{2}[^\n]*\n\s*\S")
_MATH_SPAN = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$|\\\((.+?)\\\)|(?<!\\)\\\[(.+?)\\\]", re.DOTALL)
_PROSE = re.compile(r"(?:[^\W\d_]|[\s,.:;!'’*])*")
CHANGES_VALUE = re.compile(
    r"\b(?:not|or|than|least|most|maybe|plus|minus|negative|times|half|twice|squared|cubed|root|sqrt|factorial"
    r"|log|ln|sin|cos|tan|pi|hundred|thousand|[mb]illion|trillion|[ap]\.?m)\b",
    re.IGNORECASE,
)
"""Words next to a number that cannot be dropped as its unit, or as the sentence around it."""
_NUMBER_IN_TEXT = re.compile(
    r"(?:(?<![\w)])[-−]\\?\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+/\d+|\d+(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII
)
_NUMBER_IN_WORDS = re.compile(r"(?:([^\d\\]*[a-zA-Z]{2}[,:]?) +)?\$?(-?[\d.,/]*\d%?)(?: +([a-zA-Z]{2}[^\d\\]*))?")

_DECORATION = re.compile(
    r"\\(?:left|right|displaystyle|q?quad)(?![a-zA-Z])|(?<!\\)\\[!,;: ]|\\?\$|~|\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|°"
)
_WHOLE_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?", re.ASCII)
_FRACTION = re.compile(r"(-?)(?:\\frac(?:\{(-?\d+)\}|(\d))(?:\{(-?\d+)\}|(\d))|(\d+)/(\d+))", re.ASCII)


def marked_answer(response: str) -> str | None:
    r"""The content of the last `\boxed{}`, `Answer:` line or `####`. None if that mark is empty or left open."""
    marks = list(_MARK.finditer(response))
    # In mid-line it is often prose ("to check the answer: ..."), so it counts only where there is no other mark.
    for mark in reversed([mark for mark in marks if mark.lastgroup != "aside"] or marks):
        if mark.lastgroup == "box":
            answer = _box_content(response, mark.end())
        elif mark.lastgroup == "hashes" and _HEADING.match(response, mark.end()):
            continue  # Markdown: words after the hashes, and more text below
        else:
            answer = _line_content(response, mark.end())
        answer = answer.strip()
        return answer if 0 < len(answer) <= MAX_ANSWER_CHARACTERS else None
    return None


def _box_content(response: str, start: int) -> str:
    rest = response[start:].lstrip(" ")
    if not rest.startswith("{"):  # TeX allows `\boxed 5`
        return _matched(_BARE_ARGUMENT, rest, 0) if response.startswith(" ", start) else ""
    depth = 0
    for brace in _BRACE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return rest[1 : brace.start()]
    return ""


def _line_content(response: str, start: int) -> str:
    """The rest of the line, or the next line if that is empty, less the sentence around a lone number or formula."""
    line = _matched(_LINE, response[start:], 1).strip().rstrip("*_. ")
    if len(line) > MAX_ANSWER_CHARACTERS:
        return ""
    spans = list(_MATH_SPAN.finditer(line))
    if len(spans) == 1 and _only_words(line[: spans[0].start()] + " " + line[spans[0].end() :]):
        return spans[0].group(spans[0].lastindex or 0)
    sentence = _NUMBER_IN_WORDS.fullmatch(line.replace("**", "") if line.count("**") == 2 else line)
    if sentence and _only_words(f"{sentence[1] or ''} {sentence[3] or ''}"):
        return sentence[2]
    return re.sub(r"(?<!\\)\\[()\[\]]", "", line)


def _only_words(text: str) -> bool:
    return bool(_PROSE.fullmatch(text)) and not CHANGES_VALUE.search(text)


def _matched(pattern: re.Pattern[str], text: str, group: int) -> str:
    match = pattern.match(text)
    return match.group(group) if match else ""


def last_number(response: str) -> str | None:
    numbers = _NUMBER_IN_TEXT.findall(response)
    return numbers[-1] if numbers and len(numbers[-1]) <= MAX_ANSWER_CHARACTERS else None


def gold_answer(ground_truth: Any) -> str:
    """A ground truth as text. It may be a number, a list of an answer's parts, or a solution with a marked answer."""
    if hasattr(ground_truth, "tolist"):  # from numpy
        ground_truth = ground_truth.tolist()
    if isinstance(ground_truth, list | tuple) and ground_truth:
        return ", ".join(map(gold_answer, ground_truth))
    if isinstance(ground_truth, str):
        return marked_answer(ground_truth) or ground_truth.strip()
    if isinstance(ground_truth, int) or (isinstance(ground_truth, float) and math.isfinite(ground_truth)):
        return str(ground_truth)
    raise ValueError(f"a math ground truth is text or a number, not {ground_truth!r:.200}")


def undecorated(answer: str) -> str:
    """Without what changes only an answer's looks: spacing commands, dollars, degree signs, a closing full stop."""
    answer = re.sub(r",\\!\s*", ",", answer).replace("{,}", ",").replace("−", "-")
    answer = _DECORATION.sub("", re.sub(r"\\[dtc]frac", r"\\frac", answer))
    return answer.strip().removesuffix(".").strip()


def _compact(answer: str) -> str:
    answer = undecorated(answer)
    if text := _WHOLE_TEXT.fullmatch(answer):
        answer = text[1]
    if re.fullmatch(r"[-+]?\d{1,3}(?: \d{3})+", answer):
        return answer.replace(" ", "")
    # Spaces matter between digits (1 1/2 is not 11/2), and after the comma of a list (1, 200 is not 1,200).
    answer = re.sub(r"(?<![\d,]) | (?!\d)|(?<=,) (?!\d{3})", "", " ".join(answer.split()))
    return answer.lower() if answer.isalpha() else answer


def _plain_number(text: str) -> Fraction | None:
    if len(text) > MAX_ANSWER_CHARACTERS:
        return None
    if _DECIMAL.fullmatch(text) or _GROUPED.fullmatch(text):
        return Fraction(text.replace(",", ""))
    if match := _FRACTION.fullmatch(text):
        numerator, denominator = (int(part) for part in match.groups()[1:] if part)
        return Fraction(-numerator if match[1] else numerator, denominator) if denominator else None
    return None


def normal_form(answer: str) -> str:
    """The same text for answers that differ only in spacing, or in how a rational number is written."""
    text = _compact(answer)
    number = _plain_number(text) if len(text) < 1000 else None
    return text if number is None else str(number)


def compare_plainly(gold: str, answer: str) -> bool | None:
    """Whether the two are equal, if their text or exact arithmetic settles it. None if it takes algebra."""
    gold, answer = _compact(gold), _compact(answer)
    if not answer or gold == answer:
        return bool(answer)
    if gold.isalpha() and answer.isalpha() and len(gold) > 3:  # words: as products, "east" and "seat" are equal
        return False
    if gold.endswith("%") and answer.endswith("%"):
        gold, answer = gold.rstrip("\\%"), answer.rstrip("\\%")
    if gold.startswith(("(", "[")) and gold.endswith((")", "]")) and (gold[0], gold[-1]) == (answer[0], answer[-1]):
        # Points and intervals are common, and the slowest thing for the LaTeX parser.
        ours, theirs = (side[1:-1].replace(", ", ",").split(",") for side in (gold, answer))
        verdicts = list(map(_compare_numbers, ours, theirs))
        return all(verdicts) if len(ours) == len(theirs) and None not in verdicts else None
    return _compare_numbers(gold, answer)


def _compare_numbers(gold: str, answer: str) -> bool | None:
    expected, given = _plain_number(gold), _plain_number(answer)
    if expected is None or given is None:
        return None
    if expected == given:
        return True
    rounded = "." in gold + answer and expected.denominator > 1 and given.denominator > 1
    close = abs(expected - given) <= Fraction(DECIMAL_TOLERANCE) * abs(expected)
    return rounded and close and round(expected, DECIMAL_PLACES) == round(given, DECIMAL_PLACES)
