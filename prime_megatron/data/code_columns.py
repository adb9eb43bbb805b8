"""From the columns in which a code dataset keeps its tests to a ground truth. None is "no tests"."""

import base64
import binascii
import pickletools
import re
import zlib
from typing import Any

from prime_megatron.data.answers import is_missing
from prime_megatron.data.code_tests import Tests, function_named, read_tests
from prime_megatron.data.reprs import parse_nested
from prime_megatron.data.values import BadRow, preview

MAX_UNPACKED_BYTES = 1 << 30
_PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "PUT", "STOP"}
_SOLUTION_IMPORT = re.compile(r"^\s*from solution import +(\([^)]*\)|[\w, ]+)", re.MULTILINE)


def paired_tests(value: Any) -> Any:
    """Check APPS' and TACO's `input_output`. JSON text stays text: some of its integers are too long to convert."""
    if is_missing(value) or value in ("{}", {}, "[]"):
        return None
    if read_tests(value) is None:
        raise BadRow(f"tests need the lists `inputs` and `outputs`, and these are {preview(value)}")
    return value


def contest_tests(*groups: Any) -> Tests:
    """Join CodeContests' public, private and generated tests into one set."""
    tests: Tests = {"inputs": [], "outputs": []}
    for group in groups:
        if is_missing(group):
            continue
        group = parse_nested(group) if isinstance(group, str) else group
        if not isinstance(group, dict) or not all(isinstance(group.get(side), list) for side in ("input", "output")):
            raise BadRow(f"tests need the lists `input` and `output`, and these are {preview(group)}")
        read_tests({"inputs": group["input"], "outputs": group["output"]})  # each group has to pair up by itself
        tests["inputs"] += group["input"]
        tests["outputs"] += group["output"]
    return tests


def script_tests(test: Any, entry_point: Any = None, preamble: Any = None) -> Tests | None:
    if is_missing(test):
        return None
    if not isinstance(test, str):
        raise BadRow(f"a test script must be text, and this is {preview(test)}")
    script = {"test": test, "entry_point": entry_point, "preamble": preamble}
    return {key: part for key, part in script.items() if not is_missing(part)}


def listed_asserts(asserts: Any, imports: Any, setup: Any) -> Tests | None:
    """Join MBPP's asserts into a script, after its set-up code, which builds objects of the solution's classes."""
    if not (lines := _lines(asserts)):
        return None
    return script_tests("\n".join([*_lines(imports), *_lines(setup), *lines]))


def any_tests(value: Any, metadata: Any) -> Any:
    """Read DeepCoder's `tests`, which has the form of whichever dataset the row came from."""
    if isinstance(value, str) and not is_missing(value) and not value.lstrip().startswith(("{", "[")):
        return script_tests(value)
    if isinstance(value, list) and value and all(isinstance(line, str) for line in value):
        return listed_asserts(value, None, None)
    tests = read_tests(paired_tests(value))
    if tests and "inputs" in tests and (name := function_named(metadata)):
        return {"fn_name": name} | tests
    return tests or None


def livecodebench_tests(public: Any, private: Any, metadata: Any) -> Any:
    cases: list[Any] = []
    for group in (public, private):
        if isinstance(group, str) and not is_missing(group):
            group = parse_nested(group if group.lstrip().startswith("[") else _unpacked(group))
        if not isinstance(group, list) and not is_missing(group):
            raise BadRow(f"test cases must be a list, and these are {preview(group)}")
        cases += [] if is_missing(group) else group
    return any_tests(cases, metadata)


def script_interface(script: str, question: str) -> str:
    """Return a sentence on the names that the test script calls, if the question leaves them out."""
    if imports := _SOLUTION_IMPORT.findall(script):
        names = dict.fromkeys(
            part.split()[0] for each in imports for part in each.strip("()").split(",") if part.strip()
        )
        if all(re.search(rf"\b{re.escape(name)}\b[(`:]", question) for name in names):
            return ""
        return f"The tests use {', '.join(f'`{name}`' for name in names)} from your solution."
    first = re.search(r"^ *(assert .*)", script, re.MULTILINE)
    return f"One of the tests is:\n```python\n{first[1]}\n```" if first and first[1] not in question else ""


def _lines(value: Any) -> list[str]:
    if isinstance(value, str) and value.startswith("["):  # a list in a CSV cell
        value = parse_nested(value)
    lines = [] if is_missing(value) else [value] if isinstance(value, str) else value
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise BadRow(f"tests must be a list of statements, and these are {preview(value)}")
    return lines


def _unpacked(text: str) -> str:
    """Return the one string in a base64, zlib-compressed pickle. It is only disassembled, so no code runs."""
    try:
        inflater = zlib.decompressobj()
        pickled = inflater.decompress(base64.b64decode(text), MAX_UNPACKED_BYTES)
        if inflater.unconsumed_tail:
            raise ValueError(f"they unpack to more than the limit of {MAX_UNPACKED_BYTES:,} bytes")
        steps = [
            (step.name, value) for step, value, _ in pickletools.genops(pickled) if step.name not in _PICKLE_FRAMING
        ]
        if len(steps) != 1 or "UNICODE" not in steps[0][0]:
            raise ValueError("the pickle holds something other than one string")
    except (binascii.Error, zlib.error, ValueError) as error:
        raise BadRow(f"the private tests are neither JSON nor a compressed pickle of it: {error}") from error
    return str(steps[0][1])
