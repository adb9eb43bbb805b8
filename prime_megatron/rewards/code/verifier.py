"""Runs a program against its tests, and judges the results out here."""

import hashlib
import json
import math
import re
import time
from collections.abc import Iterator
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from prime_megatron.data.code_tests import Tests
from prime_megatron.rewards.sandbox import Execution, Sandbox
from prime_megatron.rewards.task import Grade

if TYPE_CHECKING:
    from prime_megatron.settings.reward import RewardConfig

MAX_TIMEOUTS = 2
"""After this many time-outs a program's remaining tests fail, so an endless loop does not cost them all."""
FLOAT_TOLERANCE = 1e-6

_VOTED_CHARACTERS = 1 << 16
_WORD = re.compile(r"(\s*)(\S+)")
_LINE_BREAK = re.compile(r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)


def grade_program(code: str, tests: Tests, sandbox: Sandbox, config: "RewardConfig") -> Grade:
    if tests.get("test"):
        outcome = sandbox.run_script(code, tests["test"], tests.get("entry_point"), tests.get("preamble") or "")
        return Grade.of(float(outcome.finished), config.wrong_score, "timeout" if outcome.timed_out else "graded")

    cases = list(zip(tests["inputs"], tests["outputs"], strict=True))[: config.max_tests]
    passed, timeouts, seconds = 0, 0, 0.0
    behaviour = hashlib.sha256()
    for given, expected in cases:
        started = time.thread_time()  # comparing counts too
        outcome, right = _run_test(sandbox, code, tests, given, expected)
        behaviour.update(json.dumps(outcome.output[:_VOTED_CHARACTERS].split()).encode())
        passed += right
        timeouts += outcome.timed_out
        seconds += outcome.seconds + time.thread_time() - started
        if timeouts == MAX_TIMEOUTS or (config.all_or_nothing and not right):
            break
        if seconds > config.code_timeout_seconds:
            timeouts += passed < len(cases)
            break
    acc = float(passed == len(cases)) if config.all_or_nothing else passed / len(cases)
    # In a majority vote, programs agree when their outputs do. One that crashes does not vote.
    answer = f"outputs {behaviour.hexdigest()[:12]}" if outcome.finished else None
    return Grade.of(acc, config.wrong_score, "timeout" if timeouts else "graded", answer=answer)


def _run_test(sandbox: Sandbox, code: str, tests: Tests, given: Any, expected: Any) -> tuple[Execution, bool]:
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
    # Far longer than the expected value, it cannot be equal, and parsing it could take gigabytes.
    if len(outcome.output) > 1000 + 16 * len(json.dumps(expected, default=str)):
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


def _words(text: str) -> Iterator[tuple[bool, str]]:
    """Yield each word of an output, with whether it starts a new line."""
    return ((_LINE_BREAK.search(word[1]) is not None, word[2]) for word in _WORD.finditer(text))


def same_output(output: str, expected: str) -> bool:
    """Compare two outputs word by word. Spacing and blank lines do not count; a decimal may be slightly off."""
    output, expected = output.strip(), expected.strip()
    if output == expected:
        return True
    pairs = zip_longest(_words(output), _words(expected), fillvalue=(False, ""))
    return all(ours[0] == theirs[0] and _same_word(ours[1], theirs[1]) for ours, theirs in pairs)


def _same_word(word: str, expected: str) -> bool:
    if word == expected:
        return True
    numbers = "." in expected and len(word) < 1000 and _NUMBER.fullmatch(word) and _NUMBER.fullmatch(expected)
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
