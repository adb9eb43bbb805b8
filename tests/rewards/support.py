import time

import psutil
import pytest

from prime_megatron.data.prompt import Prompt
from prime_megatron.rewards.sandbox import sandbox_report


def require_sandbox():
    tier, reason = sandbox_report()
    if tier == "none":
        pytest.skip(reason)


def prompt(ground_truth, ability=None, source="source", **extra_info):
    return Prompt([0], "question", "question", source, ground_truth, ability, extra_info)


def boxed(answer):
    return f"So it is $\\boxed{{{answer}}}$."


def fenced(code):
    return f"Here it is.\n```python\n{code}\n```\n"


def eventually(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never came true"
        time.sleep(0.02)


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
