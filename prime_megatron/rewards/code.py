"""The code verifier: runs a response's last code block against its tests, and judges the results out here."""

import hashlib
import json
import math
import re
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from prime_megatron.rewards.sandbox import Outcome, Sandbox
from prime_megatron.rewards.task import Grade, Task

if TYPE_CHECKING:
    from prime_megatron.config.reward import RewardConfig

MAX_TIMEOUTS = 2
"""After so many, a program's remaining tests count as failed: an endless loop must not cost the limit 200 times."""
FLOAT_TOLERANCE = 1e-6

_FENCE = re.compile(r"(`{3,})[ \t]*([\w+#.-]*)\s*")
_PYTHON_TAGS = ("python", "python3", "py", "py3")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)


def last_code_block(response: str) -> str | None:
    """The last closed block that is marked as Python or, if none is, the last that is not marked at all.

    Responses often show a sample run in an unmarked block below the program.
    """
    blocks: dict[str, list[str]] = {}
    lines: list[str] = []
    fence = tag = ""
    for line in response.replace("\r\n", "\n").split("\n"):
        start = line.find("```")
        found = _FENCE.fullmatch(line, start) if start >= 0 else None
        if not fence:
            if found:
                fence, tag, lines = found[1], found[2].lower(), []
        elif found and not found[2] and len(found[1]) >= len(fence):
            blocks["python" if tag in _PYTHON_TAGS else tag] = [*lines, line[:start]]
            fence = ""
        else:
            lines.append(line)
    chosen = blocks.get("python", blocks.get(""))
    code = "\n".join(chosen or [])
    if code.lstrip("\n").startswith((" ", "\t")):  # inside a Markdown list
        code = textwrap.dedent(code)
    return code if code.strip() else None


def grade_code(task: Task, sandbox: Sandbox, config: "RewardConfig") -> Grade:
    tests = _read_tests(task.ground_truth)
    code = last_code_block(task.response)
    if code is None:
        return Grade.of(0.0, config.wrong_score)
    if tests.get("test"):
        outcome = sandbox.run_script(code, tests["test"], tests.get("entry_point"), tests.get("preamble") or "")
        return Grade.of(float(outcome.finished), config.wrong_score, "timeout" if outcome.timed_out else "graded")

    cases = list(zip(tests["inputs"], tests["outputs"], strict=True))[: config.max_tests]
    passed, timeouts, seconds = 0, 0, 0.0
    behaviour = hashlib.sha256()
    for given, expected in cases:
        outcome, right = _run_test(sandbox, code, tests, given, expected)
        passed += right
        timeouts += outcome.timed_out
        seconds += outcome.seconds
        behaviour.update(json.dumps(_words(outcome.output)).encode())
        if timeouts == MAX_TIMEOUTS or (config.all_or_nothing and not right):
            break
        if seconds > config.code_timeout_seconds:
            timeouts += passed < len(cases)
            break
    acc = float(passed == len(cases)) if config.all_or_nothing else passed / len(cases)
    # In a majority vote, programs agree when their outputs do. One that crashes does not vote.
    answer = f"outputs {behaviour.hexdigest()[:12]}" if outcome.finished else None
    return Grade.of(acc, config.wrong_score, "timeout" if timeouts else "graded", answer=answer)


def _read_tests(ground_truth: Any) -> Mapping[str, Any]:
    tests = json.loads(ground_truth) if isinstance(ground_truth, str) else ground_truth
    if not isinstance(tests, Mapping):
        raise ValueError(f"a code ground truth is a JSON object, not {tests!r:.200}")
    tests = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in tests.items()}  # from numpy
    if isinstance(tests.get("test"), str) and tests["test"].strip():
        return tests
    inputs, outputs = tests.get("inputs"), tests.get("outputs")
    if not (isinstance(inputs, list | tuple) and isinstance(outputs, list | tuple)):
        raise ValueError(f"a code ground truth has the lists 'inputs' and 'outputs', or 'test'; this has {list(tests)}")
    if not inputs or len(inputs) != len(outputs):
        raise ValueError(f"a code ground truth has {len(inputs)} inputs and {len(outputs)} outputs")
    return {**tests, "test": None}


def _run_test(sandbox: Sandbox, code: str, tests: Mapping[str, Any], given: Any, expected: Any) -> tuple[Outcome, bool]:
    preamble = tests.get("preamble") or ""
    if not tests.get("fn_name"):
        outcome = sandbox.run_program(code, _as_text(given), preamble)
        return outcome, outcome.finished and same_output(outcome.output, _as_text(expected))
    if isinstance(given, str):  # LiveCodeBench's form: each argument is a line of JSON, and the result is JSON too
        given = [json.loads(line) for line in given.splitlines() if line.strip()]
        expected = json.loads(expected) if isinstance(expected, str) else expected
    outcome = sandbox.run_call(code, tests["fn_name"], given if isinstance(given, list | tuple) else [given], preamble)
    if not outcome.finished:
        return outcome, False
    # APPS wraps some problems' results in a list of one.
    wrapped = expected if isinstance(expected, list) and len(expected) == 1 else []
    try:
        result = json.loads(outcome.output)
        return outcome, any(_same_value(result, candidate) for candidate in (expected, *wrapped))
    except (ValueError, RecursionError):  # the program left early, or wrote over its own result
        return outcome, False


def _as_text(value: Any) -> str:
    return "".join(f"{line}\n" for line in value) if isinstance(value, list | tuple) else str(value)


def _words(text: str) -> list[list[str]]:
    return [words for line in text.splitlines() if (words := line.split())]


def same_output(output: str, expected: str) -> bool:
    """Line by line and word by word. Spacing and blank lines do not count, and a decimal may be slightly off."""
    ours, theirs = _words(output), _words(expected)
    if ours == theirs:
        return True
    return list(map(len, ours)) == list(map(len, theirs)) and all(map(_same_word, output.split(), expected.split()))


def _same_word(word: str, expected: str) -> bool:
    if word == expected:
        return True
    numbers = "." in expected and _NUMBER.fullmatch(word) and _NUMBER.fullmatch(expected)
    return bool(numbers) and _close(float(word), float(expected))


def _close(value: float, expected: float) -> bool:
    return math.isclose(value, expected, rel_tol=FLOAT_TOLERANCE, abs_tol=FLOAT_TOLERANCE)


def _same_value(value: Any, expected: Any) -> bool:
    """Compares data that came through JSON, so no method that the program wrote takes part."""
    if isinstance(expected, list | tuple):
        return isinstance(value, list) and len(value) == len(expected) and all(map(_same_value, value, expected))
    if isinstance(expected, dict):
        expected = {str(key): item for key, item in expected.items()}
        same_keys = isinstance(value, dict) and value.keys() == expected.keys()
        return same_keys and all(_same_value(value[key], item) for key, item in expected.items())
    if isinstance(expected, float) and isinstance(value, int | float) and abs(value) < 1e308:
        return _close(value, expected)
    return value == expected
