"""From what a dataset keeps in its answer columns to a ground truth. None is "no answer"."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

from prime_megatron.data.boxes import BOX, last_box

# PURE's marker, and what pandas and spreadsheets leave in a cell. "None" is the answer to some problems.
_NO_ANSWER = frozenset(
    ("", "null", "NULL", "NaN", "nan", "n/a", "N/A", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?")
)
_PLACEHOLDERS = ("proof", "notfound", "not found", "not_found")  # NuminaMath's, in any letter case
# 2e+1 could hold Euler's number. Programs write 2E+1 or 2e+01.
_FLOAT = re.compile(r"-?\d+(\.\d+|(\.\d+)?(E[+-]\d{1,3}|e[+-]\d{2,3}))")
_TYPESET = re.compile(r"[-\u2212]?(\d+|\d{1,3}([\xa0\u2009\u202f]\d{3})+)(\.\d+)?")
_GROUPED = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in _NO_ANSWER or (len(value) < 20 and value.strip().lower() in _PLACEHOLDERS)
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def number_text(value: int | float | Decimal) -> str:
    """Write a number without needless zeros or an exponent: 27.0 is "27", and 1e-07 is "0.0000001"."""
    text = format(Decimal(str(value)), "f")
    return text.rstrip("0").rstrip(".") if "." in text else text


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def as_given(value: Any) -> Any:
    """Return verl's ground truth untouched, as users' reward functions expect it, or None if it is missing."""
    return None if is_missing(value) else value


def final_answer(value: Any) -> Any:
    """Read an answer column, which holds the answer itself or a worked solution that marks it."""
    if is_missing(value):
        return None
    if is_number(value):
        return number_text(value)
    if isinstance(value, list) and len(value) == 1 and not (isinstance(value[0], dict) and "input" in value[0]):
        return final_answer(value[0])
    if not isinstance(value, str) or re.match(r"""\s*(\[\s*)?\{\s*["']""", value):  # an object, such as tests
        return value
    text = value.strip()
    if "####" in text:
        text = text.rpartition("####")[2].strip()
        return (text.replace(",", "") if _GROUPED.fullmatch(text) else text) or None
    if "\\boxed" in text and ("\n" in text or text.count("\\boxed") == 1):
        return last_box(text)
    if not text.isascii() and _TYPESET.fullmatch(text):
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace(" ", "")
    return number_text(Decimal(text)) if _FLOAT.fullmatch(text) else text


def listed_answer(value: Any) -> Any:
    """Join the parts of one answer, which OlympiadBench lists, each between dollar signs."""
    if not isinstance(value, list):
        return final_answer(value)
    parts = (str(part) for part in map(final_answer, value) if part is not None)
    return ", ".join(re.sub(r"(?<!\\)\$", "", part).strip() for part in parts) or None


def solution_answer(value: Any) -> Any:
    """Return the answer that a worked solution marks, as in MATH, or None if it marks none."""
    if isinstance(value, str) and "####" not in value:
        if BOX.search(value):
            return last_box(value)
        if re.search(r"\n|[A-Za-z]{2,} +[A-Za-z]{2,}", value.strip()):
            return None
    return final_answer(value)
