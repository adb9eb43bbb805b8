import os
from collections import Counter

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    """End the output with one line for each reason why tests were skipped."""
    result = yield
    reports = terminalreporter.stats.get("skipped", [])
    reasons = Counter(" ".join(report.longrepr[2].removeprefix("Skipped: ").split()) for report in reports)
    if reasons:
        terminalreporter.section("skipped, and why")
        for reason, count in reasons.most_common():
            terminalreporter.line(f"{count:4}  {reason}")
        terminalreporter.line("CONTRIBUTING.md says what the tests need, and which ones other commands run.")
    return result
