"""A grading process, the other end of pool.py. It imports only what its tasks turn out to need."""

import functools
import os
import resource
import sys
import traceback
from multiprocessing.connection import Connection
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, cast

from prime_megatron.data.chat.thinking import answer_text
from prime_megatron.data.code_tests import Tests, read_tests
from prime_megatron.errors import UserError
from prime_megatron.rewards.math import comparison, extraction
from prime_megatron.rewards.task import Grade, Task, TimeLimit
from prime_megatron.support.processes import follow_parent

if TYPE_CHECKING:
    from prime_megatron.rewards.sandbox import Sandbox
    from prime_megatron.settings.reward import RewardConfig

_LOADING_SECONDS = 300.0
_SYMPY_MEMORY_BYTES = 4 * 2**30
_MAX_ERROR_CHARACTERS = 4000
_MAX_INTEGER_DIGITS = 100_000  # in tests and results; some contest problems go past the default of 4,300


class _Worker:
    def __init__(self, connection: Connection, config: "RewardConfig") -> None:
        self._connection = connection
        self._config = config
        self._sandbox: Sandbox | None = None
        self._usual = TimeLimit.usual(vars(config))
        self._function = None
        sys.set_int_max_str_digits(_MAX_INTEGER_DIGITS)
        if config.function:
            from prime_megatron.rewards.function import RewardFunction

            self._function = RewardFunction(config)

    def grade(self, task: Task) -> Grade:
        try:
            if self._function:
                return self._function(task)
            if not task.has_ground_truth:
                return Grade(0.0, 0.0, "no_ground_truth")
            if not isinstance(task.ground_truth, str) or len(task.ground_truth) > 100_000:
                self._allow(TimeLimit(_LOADING_SECONDS))
            text, tests = answer_text(task.response, task.thinking_opened), read_tests(task.ground_truth)
            if tests is None and task.ability != "code":
                return self._grade_math(text, task)
            if not tests:
                raise ValueError(f"a code problem's ground truth holds no tests: {task.ground_truth!r:.200}")
            return self._grade_code(text, tests)
        except (Exception, SystemExit):  # noqa: BLE001 - a verifier's failure is reported to the trainer, which counts it
            error = traceback.format_exc()[-_MAX_ERROR_CHARACTERS:]
            return Grade.of(0.0, self._config.wrong_score, "error", error=error)

    def _allow(self, limit: TimeLimit) -> None:
        """Have the pool kill this process if the work that follows takes longer."""
        self._connection.send(limit)

    def _grade_math(self, text: str, task: Task) -> Grade:
        config = self._config
        gold = extraction.gold_answer(task.ground_truth)
        if config.math_answer == "marked":
            answer = extraction.marked_answer(text, gold)
        else:
            answer = None if task.truncated else extraction.last_number(text)
        if answer is None:
            return Grade.of(0.0, config.wrong_score)
        right = comparison.compare(gold, answer, functools.cache(self._load_algebra))
        return Grade.of(float(right), config.wrong_score, answer=comparison.normal_form(answer))

    def _load_algebra(self) -> ModuleType:
        """Import sympy outside the grading's time limit, and start that limit again."""
        self._allow(TimeLimit(_LOADING_SECONDS))
        from prime_megatron.rewards.math import equivalence

        _limit_memory()
        self._allow(self._usual)
        return equivalence

    def _grade_code(self, text: str, tests: Tests) -> Grade:
        from prime_megatron.rewards.code.extraction import find_program
        from prime_megatron.rewards.code.verifier import grade_program
        from prime_megatron.rewards.sandbox import open_sandbox

        config = self._config
        if (program := find_program(text)) is None:
            return Grade.of(0.0, config.wrong_score)
        if self._sandbox is None or not self._sandbox.alive:
            self._sandbox = open_sandbox(config)
        # The sandbox keeps the real limits. This one only catches a sandbox that has stopped answering.
        longest_run = max(config.test_timeout_seconds, config.script_timeout_seconds)
        self._allow(TimeLimit(_LOADING_SECONDS + 4 * (config.code_timeout_seconds + longest_run)))
        return grade_program(program, tests, self._sandbox, config)


def _limit_memory() -> None:
    """Cap this process's memory: an answer such as 2^{10^{11}} makes sympy take gigabytes within the time limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_SYMPY_MEMORY_BYTES, hard))


def main() -> None:
    connection, parent = Connection(int(sys.argv[1])), int(sys.argv[2])
    del sys.argv[1:]
    os.set_inheritable(connection.fileno(), False)
    follow_parent(parent)
    try:
        # The settings were validated by the trainer; importing pydantic here would triple the start-up time.
        config = cast("RewardConfig", SimpleNamespace(**connection.recv()))
        try:
            worker = _Worker(connection, config)
        except UserError as error:
            connection.send(str(error))
            return
        connection.send(None)
        while True:
            connection.send(worker.grade(connection.recv()))
    except (EOFError, ConnectionError):  # the trainer has gone
        return
