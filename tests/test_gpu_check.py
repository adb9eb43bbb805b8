"""How `gpu_check` runs its parts. The parts themselves are in tests/gpu_paths/test_gpu_check.py."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Part
from tests.ranks import ROOT

PARTS = """
import os, subprocess, sys, time
name, scratch = sys.argv[1], sys.argv[3]
if name == "machine":
    print("Card: a card")
elif name == "crashes":
    print("Result: half of it \\x1b[2J```", flush=True)
    os.abort()
elif name == "hangs":
    open(scratch + "/weights", "w").close()
    print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"]).pid, scratch, flush=True)
    time.sleep(300)
elif name == "lacks":
    print("Skipped: no such library.\\na library's last words")
    sys.exit(77)
elif name == "works":
    print(f"noise\\nResult: offline={os.environ['HF_HUB_OFFLINE']}")
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def check(tmp_path, capsys, *names):
    parts = {name: Part(100, r"^Result: ") for name in names}
    status = gpu_check.check(parts, [sys.executable, "-c", PARTS], 600, tmp_path)
    _, block, after = capsys.readouterr().out.split("```")
    assert after == "\n"
    return status, block


def test_it_goes_on_past_a_failure_and_says_what_it_skipped(tmp_path, capsys):
    status, block = check(tmp_path, capsys, "crashes", "lacks", "silent", "works")
    assert status == 1 and "\x1b" not in block and "1 ok, 1 skipped, 2 FAILED" in block
    for line in ("Card: a card", "exit status -6", "no such library.", "it reported nothing", "offline=1"):
        assert f"\n  {line}\n" in block
    assert "half of it" in block and "noise" not in block and "noise" in (tmp_path / "works.log").read_text()
    assert "not asked for: doctor, prime, experts, lora, benchmark, tests" in block
    assert check(tmp_path, capsys, "lacks", "works")[0] == 0


def test_a_part_that_hangs_is_ended_with_its_children_and_its_files(tmp_path, monkeypatch):
    log, wait = tmp_path / "log", subprocess.Popen.wait

    def time_out_once_it_hangs(process, timeout=None):
        while timeout and not log.read_text().endswith("\n"):
            assert process.poll() is None
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", time_out_once_it_hangs)
    result = gpu_check.run_part([sys.executable, "-c", PARTS, "hangs"], "^Result", 0.01, log)
    assert result.status == "FAILED" and "stopped at its limit" in result.lines[0]
    child, scratch = log.read_text().split()
    assert not os.path.exists(scratch)
    for _ in range(100):
        if not is_running(int(child)):
            break
        time.sleep(0.1)
    assert not is_running(int(child))


def test_unused_time_passes_on_and_all_parts_end_within_nine_minutes(tmp_path, monkeypatch):
    now, limits = [0.0], []

    def run_part(command, figures, limit, log):
        limits.append(limit)
        now[0] += 5 if command[-1] == "machine" else limit
        return gpu_check.Result("ok", 0, [])

    monkeypatch.setattr(gpu_check, "run_part", run_part)
    monkeypatch.setattr(gpu_check.time, "monotonic", lambda: now[0])
    gpu_check.check(gpu_check.PARTS, [], 60 * gpu_check.DEFAULT_MINUTES, tmp_path)
    expected = [22.435897, 116.153846, 94.230769, 53.846154, 53.846154, 40.384615, 107.692308, 53.846154]
    assert limits == pytest.approx(expected) and now[0] < 9 * 60


def test_without_a_gpu_it_checks_nothing_and_fails(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "benchmarks.gpu_check"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and "sees no GPU" in done.stderr and "```" not in done.stdout


@pytest.mark.parametrize("engine", ["vllm", "embedded"])
def test_by_the_plan_each_step_fits_an_h100_and_is_skipped_on_a_small_card(engine):
    from benchmarks.gpu_steps import CASES

    for case in CASES.values():
        own = engine if case.engine == "auto" else case.engine
        assert case.memory_problem(79 << 30, own) is None
        assert "GiB are usable" in case.memory_problem(24 << 30, own)
