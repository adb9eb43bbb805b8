"""`reward_model.function` runs concurrently. Each function here ends only if four calls are under way together."""

import pytest

from prime_megatron.credit.step_function import StepCall, StepFunction
from prime_megatron.errors import UserError

FUNCTIONS = """
import asyncio, signal, threading
threads, tasks = threading.Barrier(4, timeout=30), asyncio.Barrier(4)

def waits(steps, ground_truth):
    threads.wait()
    return [1 / ground_truth] * len(steps)

async def awaits(steps, ground_truth):
    await asyncio.wait_for(tasks.wait(), 30)
    return [1 / ground_truth] * len(steps)

def uses_signals(steps):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return [0]
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "steps.py").write_text(FUNCTIONS)
    return lambda name, concurrency: StepFunction(f"{tmp_path}/steps.py:{name}", concurrency)


def score(function, truths):
    return function.score([StepCall("q", ["a" if truth != "" else " "], truth, {}) for truth in truths], lambda: None)


@pytest.mark.parametrize("name", ["waits", "awaits"])
def test_calls_overlap_and_keep_their_order(load, name):
    function = load(name, 4)
    for _ in range(2):  # the barrier is bound to the first event loop, as a user's client would be
        assert score(function, [1, 2, "", 4, -1]) == [[1], [0.5], [-1], [0.25], [-1]]
    with pytest.raises(UserError, match=f"(?s){name}\\) failed.*ZeroDivisionError"):
        score(function, [1, 0, 1, 1])
    with pytest.raises(UserError, match=r"must return a finite score in \[-1, 1\]"):
        score(function, [1, 0.5, 1, 1])


def test_one_call_at_a_time_runs_in_the_main_thread(load):
    assert score(load("uses_signals", 1), [1]) == [[0]]
    with pytest.raises(UserError, match="function_concurrency to 1"):
        score(load("uses_signals", 2), [1])
