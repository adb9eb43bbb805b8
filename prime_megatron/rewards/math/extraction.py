"""Finding the answer in the answer text, and in a ground truth."""

import math
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

from prime_megatron.data.boxes import BOX, box_content
from prime_megatron.data.reprs import parse_repr
from prime_megatron.data.values import BadRow
from prime_megatron.rewards.answer_tags import tagged_answer
from prime_megatron.rewards.math import words
from prime_megatron.rewards.math.comparison import has_more_parts, normal_form
from prime_megatron.rewards.math.numbers import MAX_ANSWER_CHARACTERS

MAX_BOXES = 64
"""The most boxes that are joined into one list."""

_MARK = re.compile(
    r"(?:^|(?=[\\<#a]))"  # most characters start no mark, and this tells so at once
    rf"(?:(?P<box>{BOX.pattern})"
    r"|(?P<tag><answer>)"
    r"|(?P<line>^(?:_|[^\w\n<]){0,12}(?:the )?(?:final )?answer[*_]{0,2} ?[:：])"
    r"|(?P<hashes>(?<!#)####(?!#))"
    r"|(?P<aside>\banswer[*_]{0,2} ?[:：]))",
    re.IGNORECASE | re.MULTILINE,
)
_LINE = re.compile(r"[\s*_]*(\\\[.*?\\\]|\$\$.*?\$\$|[^\n]*)", re.DOTALL)
# Perhaps an emoji or a numbering, then a word.
_HEADING = re.compile(r"(?:_|[^\w\n\\$]){0,12}(?:\w{1,2}[.)][ \t*_]+)?[^\W\d_]{2}[^\n]*(?P<text_below>\n\s*\S)?")
_BOLD = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])")
_NUMBER_IN_TEXT = re.compile(
    r"(?:(?<![\w)])[-−]\\?\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+/\d+|\d+(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII
)
# What stands between the boxes of a list, or of a hedge: "$ or $x_2 = ".
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$,;/*&-]|\\[()\[\],; \\]|\\q?quad|\\text\s*\{|\}"
    r"|\b(?:and|or|maybe|perhaps|possibly)\b|\b[a-zA-Z](?:_\{?\w\}?)?\s*&?=)*"
)
_ADDING = {"other", "another", "also", "alternatively", "case"}
_CONCLUDING = {"so", "thus", "hence", "therefore", "total", "sum", "final", "answer"}
_CORRECTING = {"but", "wait", "actually", "instead", "rather", "mistake", "wrong", "correction"}
_POINTING = {"see", "as", "shown", "given", "boxed", "box", "in", "the", "above"}


def marked_answer(text: str, gold: str = "") -> str | None:
    r"""Return what the last `\boxed{}`, `<answer>`, `Answer:` line or `####` holds, or None if it is empty or open.

    Boxes in a row are one list. So are all the boxes of a response, if the words before the last one say that it adds a
    value, or if they correct nothing and the ground truth has more parts than that box.
    """
    marks = list(_MARK.finditer(text))
    boxes = [mark for mark in marks[-4 * MAX_BOXES :] if mark.lastgroup == "box"][-MAX_BOXES:]
    boxed = _boxed_answer(text, boxes, gold) if boxes else ""
    for mark in reversed([mark for mark in marks if not _is_prose(mark)] or marks):
        if mark.lastgroup == "box":
            answer = boxed
        elif mark.lastgroup == "tag":
            answer = _without_markdown(" ".join(tagged_answer(text, mark.start()).split()))
        elif mark.lastgroup == "hashes" and (heading := _HEADING.match(text, mark.end())) and (boxes or heading[1]):
            continue  # Markdown
        else:
            answer = _without_markdown(_LINE.match(text, mark.end())[1].partition("</answer>")[0])  # type: ignore[index]
        if boxed and _restates(answer, boxed):
            answer = boxed
        return answer if 0 < len(answer) <= MAX_ANSWER_CHARACTERS else None
    return None


def last_number(text: str) -> str | None:
    numbers = _NUMBER_IN_TEXT.findall(text)
    return numbers[-1] if numbers and len(numbers[-1]) <= MAX_ANSWER_CHARACTERS else None


def gold_answer(ground_truth: Any) -> str:
    """Return a ground truth as text. It may be a number, a list of parts, or a solution with a marked answer."""
    if hasattr(ground_truth, "tolist"):  # from numpy
        ground_truth = ground_truth.tolist()
    if isinstance(ground_truth, str) and "".join(ground_truth[:20].split()).startswith(("['", '["')):
        with suppress(BadRow):  # a list of strings, as text
            ground_truth = parse_repr(ground_truth)
    if isinstance(ground_truth, list | tuple) and ground_truth:
        return ", ".join(map(gold_answer, ground_truth))
    if isinstance(ground_truth, str):
        return marked_answer(ground_truth) or ground_truth.strip()
    if isinstance(ground_truth, int) or (isinstance(ground_truth, float) and math.isfinite(ground_truth)):
        return str(ground_truth)
    raise ValueError(f"a math ground truth is text or a number, not {ground_truth!r:.200}")


def _is_prose(mark: re.Match[str]) -> bool:
    """Say whether `answer:` stands inside a sentence ("to check the answer: ..."), and so yields to any other mark."""
    before = mark.string[max(0, mark.start() - 30) : mark.start()].lower().rstrip("*_ ")
    before = before.removesuffix("final").rstrip().removesuffix("the").rstrip("*_ ")
    return mark.lastgroup == "aside" and not before.endswith((".", "!", "?", "}", "$", "\\)", "\\]"))


def _boxed_answer(text: str, boxes: list[re.Match[str]], gold: str) -> str:
    last, _ = box_content(text, boxes[-1].end())
    if len(boxes) == 1 or not 0 < len(last) <= MAX_ANSWER_CHARACTERS:
        return last
    contents, ends = zip(*(box_content(text, box.end()) for box in boxes), strict=True)
    first = len(boxes) - 1
    while first and 0 <= boxes[first].start() - ends[first - 1] < 80:
        if not _BETWEEN_BOXES.fullmatch(text, ends[first - 1], boxes[first].start()):
            break
        first -= 1
    if first == len(boxes) - 1:
        between = {word.strip(".,:;!*$") for word in text[ends[-2] : boxes[-1].start()].lower().split()}
        adds = len(between) <= 12 and between & _ADDING and not between & _CONCLUDING
        corrects = len(between) <= 24 and between & _CORRECTING
        if not corrects and (adds or has_more_parts(gold, last)):
            first = 0
    parts = (part for part in contents[first:] if 0 < len(part) <= MAX_ANSWER_CHARACTERS)
    return ", ".join({normal_form(part): part for part in parts}.values())


def _without_markdown(line: str) -> str:
    """Return a line without its emphasis, and without the sentence that Minerva's prompt has models end with."""
    if len(line) > MAX_ANSWER_CHARACTERS:
        return ""
    return _BOLD.sub("", line).strip().rstrip("*_. ").strip("`").removesuffix(". I hope it is correct").strip()


def _restates(sentence: str, boxed: str) -> bool:
    """Say whether a sentence after a box only points to it, or states its value first and denies nothing."""
    said = [word.strip(".,:!*") for word in sentence.lower().split()]
    if not (number := _NUMBER_IN_TEXT.search(sentence)):
        return bool(said) and _POINTING.issuperset(said)
    before, after = (
        text.replace("\\)", "").strip("$*(). ").removesuffix("\\").lower().split()
        for text in sentence.split(number[0], 1)
    )
    is_stated = len(before) > 1 and before[-1].endswith(("s", "ed")) and "".join(after[:1]).rstrip(",").isalpha()
    # Any later number only counts something else, as in "for the 3 shelves".
    is_alone = all(word in ("in", "for", "the") for word, then in pairwise(after) if _NUMBER_IN_TEXT.search(then))
    return is_stated and is_alone and normal_form(number[0]) == normal_form(boxed) and words.is_neutral(said)
