"""The one rule for whether a ground truth is a code problem's tests, and their forms. Only the standard library."""

import re
from collections.abc import Mapping
from typing import Any

from prime_megatron.data.reprs import parse_nested
from prime_megatron.data.values import BadRow, preview

# Either `inputs`, `outputs` and perhaps `fn_name`; or `test`, and perhaps `entry_point` and `preamble`. Or empty.
Tests = dict[str, Any]

_SCRIPT_KEYS = ("test", "test_code", "functional")
_KEY = r"(?:inputs|outputs|fn_name|test|test_code|functional|entry_point|preamble|import_prefix)"
_MENTIONS_TESTS = re.compile(rf"""\s*(?:\{{(?=\s*["']).*?["']{_KEY}|\[\s*\{{.*?["']input)["']\s*:""", re.DOTALL)


def read_tests(truth: Any) -> Tests | None:
    """Return a ground truth's tests, or None if it is anything else. Raises `BadRow` for broken tests."""
    if isinstance(truth, str):
        if not _MENTIONS_TESTS.match(truth):
            return None
        try:
            truth = parse_nested(truth)
        except BadRow as error:
            raise BadRow(f"the tests are {error}") from error
    truth = _plain(truth)
    if (
        isinstance(truth, list)
        and truth
        and all(isinstance(c, Mapping) and {"input", "output"} <= c.keys() for c in truth)
    ):
        return _from_cases(truth)
    if not isinstance(truth, Mapping):
        return None
    # In a parquet file every row has every key, as null where it has no value.
    values = {key: _plain(value) for key, value in truth.items() if value is not None}
    scripts = [values[key] for key in _SCRIPT_KEYS if isinstance(values.get(key), str)]
    if script := next((each for each in scripts if each.strip()), None):
        parts = {
            "entry_point": values.get("entry_point"),
            "preamble": values.get("preamble", values.get("import_prefix")),
        }
        if not all(isinstance(part or "", str) for part in parts.values()):
            raise BadRow("`entry_point` and `preamble` must be text")
        return {"test": script} | {key: part for key, part in parts.items() if part}
    if {"inputs", "outputs"} <= truth.keys() or ("fn_name" in truth and truth.keys() & {"inputs", "outputs"}):
        return _from_lists(values)
    return {} if scripts else None


def _plain(value: Any) -> Any:
    """pandas gives arrays for lists."""
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def _from_lists(values: Mapping[str, Any]) -> Tests:
    inputs, outputs = values.get("inputs"), values.get("outputs")
    if not inputs and not outputs:
        return {}
    if not isinstance(inputs, list) or not isinstance(outputs, list):
        raise BadRow(f"tests need the lists `inputs` and `outputs`, and these are {preview(values)}")
    if len(inputs) != len(outputs):
        raise BadRow(f"the tests have {len(inputs)} inputs and {len(outputs)} outputs")
    return {"inputs": inputs, "outputs": outputs} | {
        key: values[key] for key in ("fn_name", "preamble") if values.get(key)
    }


def _from_cases(cases: list[Mapping[str, Any]]) -> Tests:
    """Read tests from a list of objects with `input` and `output`, as DeepCoder and LiveCodeBench have."""
    name = cases[0].get("fn_name") or function_named(cases[0].get("metadata"))
    inputs, outputs = ([_plain(case[side]) for case in cases] for side in ("input", "output"))
    return _from_lists({"inputs": inputs, "outputs": outputs, "fn_name": name})


def function_named(metadata: Any) -> str | None:
    """Return the function that the tests call, which LiveCodeBench names in `metadata`."""
    metadata = parse_nested(metadata) if isinstance(metadata, str) and metadata.startswith("{") else metadata
    return metadata.get("func_name") if isinstance(metadata, Mapping) else None
