"""The process-wide pool behind the public `compute_score`."""

import atexit
import os
import threading
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from prime_megatron.data.code_tests import read_tests
from prime_megatron.data.values import BadRow
from prime_megatron.rewards.pool import Pool, available_cores
from prime_megatron.rewards.task import Grade, Task

_lock = threading.Lock()
_pool: Pool | None = None
_settings: dict[str, Any] | None = None
_task = Task("", "", None)


def follow_run(settings: dict[str, Any], task: Task) -> None:
    """Make `compute_score` grade as the run would, with what verl's signature cannot carry to it."""
    global _settings, _task
    _settings, _task = settings, task


def submit_builtin(data_source: str, response: str, ground_truth: Any, thinking_opened: bool = False) -> Future[Grade]:
    global _pool, _settings
    task = Task(data_source, response, ground_truth, None, None, _task.truncated, thinking_opened)
    if _task.thinking_opened and response == _task.response:  # not a part of it that the user's function cut out
        task = replace(task, thinking_opened=True)
    try:
        needs_sandbox = read_tests(ground_truth) is not None
    except BadRow:  # the grade will say so
        needs_sandbox = False
    with _lock:
        if _settings is None:
            from prime_megatron.settings.reward import RewardConfig

            _settings = RewardConfig().model_dump()
        if needs_sandbox:
            from prime_megatron.rewards.sandbox import choose_tier

            choose_tier(_settings["sandbox"])
        if _pool is None:
            _pool = Pool(_settings, available_cores())
        return _pool.submit(task)


@atexit.register
def close_builtin() -> None:
    """End the processes behind `compute_score`. Its next call starts new ones."""
    global _pool
    with _lock:
        pool, _pool = _pool, None
    if pool:
        pool.close()


def _forget_after_fork() -> None:
    """Drop the pool in a forked child, which has none of its threads."""
    global _pool, _lock
    _pool, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_after_fork)
