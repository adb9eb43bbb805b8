"""From what a dataset keeps in its answer columns to a ground truth. None is "no answer"."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

from prime_megatron.data.rows import BadRow, parse_json, preview

# PURE's marker, and what pandas and spreadsheets leave in a cell. "None" is the answer to some problems.
_NO_ANSWER = frozenset(
    ("", "null", "NULL", "NaN", "nan", "n/a", "N/A", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?")
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?=(\{)|([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
# 2e+1 could hold Euler's number. Programs write 2E+1 or 2e+01.
_FLOAT = re.compile(r"-?\d+(\.\d+|(\.\d+)?(E[+-]\d{1,3}|e[+-]\d{2,3}))")
_TYPESET = re.compile(r"[-\u2212]?(\d+|\d{1,3}([\xa0\u2009\u202f]\d{3})+)(\.\d+)?")
_GROUPED = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_TESTS = re.compile(r'\s*\{\s*"(inputs|outputs|fn_name|test|entry_point|preamble)"')


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in _NO_ANSWER
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def number_text(value: int | float | Decimal) -> str:
    """27.0 is "27", and 1e-07 is "0.0000001"."""
    text = format(Decimal(str(value)), "f")
    return text.rstrip("0").rstrip(".") if "." in text else text


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def as_given(value: Any) -> Any:
    """verl's ground truth goes to users' reward functions, which expect it untouched."""
    return None if is_missing(value) else value


def final_answer(value: Any) -> Any:
    """An answer column: the answer itself, or a worked solution that marks it."""
    if is_missing(value):
        return None
    if is_number(value):
        return number_text(value)
    if isinstance(value, list) and len(value) == 1:
        return final_answer(value[0])
    if not isinstance(value, str) or _TESTS.match(value):
        return value
    text = value.strip()
    if "####" in text:
        text = text.rpartition("####")[2].strip()
        return (text.replace(",", "") if _GROUPED.fullmatch(text) else text) or None
    if "\\boxed" in text and ("\n" in text or text.count("\\boxed") == 1):
        return _last_box(text)
    if not text.isascii() and _TYPESET.fullmatch(text):
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace(" ", "")
    return number_text(Decimal(text)) if _FLOAT.fullmatch(text) else text


def listed_answer(value: Any) -> Any:
    """OlympiadBench lists the parts of one answer, each between dollar signs."""
    if not isinstance(value, list):
        return final_answer(value)
    parts = (str(part) for part in map(final_answer, value) if part is not None)
    return ", ".join(re.sub(r"(?<!\\)\$", "", part).strip() for part in parts) or None


def solution_answer(value: Any) -> Any:
    """MATH has only the worked solution. Prose that marks no answer has none."""
    if isinstance(value, str) and "####" not in value:
        if _BOX.search(value):
            return _last_box(value)
        if re.search(r"\n|[A-Za-z]{2,} +[A-Za-z]{2,}", value.strip()):
            return None
    return final_answer(value)


def _last_box(text: str) -> str | None:
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    if not boxes[-1][1]:  # `\boxed 5`
        return boxes[-1][2].rstrip(".")
    depth, start = 0, boxes[-1].end()
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip() or None
    return None


def contest_tests(*groups: Any) -> dict[str, list[str]]:
    """CodeContests' public, private and generated tests, as one set."""
    tests: dict[str, list[str]] = {"inputs": [], "outputs": []}
    for group in groups:
        if is_missing(group):
            continue
        group = parse_json(group) if isinstance(group, str) else group
        if not isinstance(group, dict) or not all(isinstance(group.get(side), list) for side in ("input", "output")):
            raise BadRow(f"tests need the lists `input` and `output`, and these are {preview(group)}")
        _check_pairs(group["input"], group["output"])
        tests["inputs"] += group["input"]
        tests["outputs"] += group["output"]
    return tests


def script_tests(test: Any, entry_point: Any, preamble: Any = None) -> dict[str, Any] | None:
    if is_missing(test):
        return None
    script = {"test": test, "entry_point": entry_point, "preamble": preamble}
    return {key: part for key, part in script.items() if not is_missing(part)}


def paired_tests(value: Any) -> Any:
    """APPS' and TACO's `input_output`, left as JSON text if it is: some of its integers are too long to convert."""
    if is_missing(value) or value in ("{}", {}):
        return None
    if not holds_tests(value):
        raise BadRow(f"tests need the lists `inputs` and `outputs`, and these are {preview(value)}")
    return value


def holds_tests(truth: Any) -> bool:
    if isinstance(truth, str):
        return bool(_TESTS.match(truth)) or (truth.startswith("{") and '"inputs"' in truth)
    return isinstance(truth, dict) and ({"inputs", "outputs"} <= truth.keys() or isinstance(truth.get("test"), str))


def checked_tests(truth: Any) -> dict[str, Any] | None:
    """The tests in a ground truth that `holds_tests`. None if there are none: any program would pass."""
    try:
        tests = parse_json(truth) if isinstance(truth, str) else truth
    except BadRow as error:
        raise BadRow(f"the tests are {error}") from error
    if tests.get("test") is not None:
        if not all(isinstance(tests.get(key) or "", str) for key in ("test", "entry_point", "preamble")):
            raise BadRow("`test`, `entry_point` and `preamble` must be text")
        return tests if tests["test"] else None
    inputs, outputs = tests.get("inputs"), tests.get("outputs")
    if not inputs and not outputs:
        return None
    if not isinstance(inputs, list) or not isinstance(outputs, list):
        raise BadRow("tests need the lists `inputs` and `outputs`")
    _check_pairs(inputs, outputs)
    return tests


def _check_pairs(inputs: list[Any], outputs: list[Any]) -> None:
    if len(inputs) != len(outputs):
        raise BadRow(f"the tests have {len(inputs)} inputs and {len(outputs)} outputs")
