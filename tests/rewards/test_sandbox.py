"""Each guard, in each tier. Programs aim only at files, listeners and processes that the test itself made."""

import os
import socket
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from prime_megatron.doctor.grading import code_sandbox
from prime_megatron.errors import UserError
from prime_megatron.rewards import compute_score
from prime_megatron.rewards.grading import Grader
from prime_megatron.rewards.sandbox import Sandbox, choose_tier, runner, sandbox_report, tiers
from prime_megatron.rewards.sandbox.inside.confine import landlock_version
from prime_megatron.rewards.sandbox.runner import Limits
from prime_megatron.rollout.environments.python import PythonTool
from prime_megatron.settings.reward import RewardConfig
from prime_megatron.settings.rollout import RolloutConfig

LIMITS = Limits(test_seconds=20, script_seconds=20, memory_bytes=2**28, output_bytes=2**20, threads=4)
CONFINING = ["bubblewrap", "bubblewrap without Landlock", "seccomp", "seccomp without Landlock"]


def open_sandbox(name, limits=LIMITS):
    tier = name.split()[0]
    if tier != "none" and tiers.why_unavailable(tier):
        pytest.skip(f"{tier}: {tiers.why_unavailable(tier)}")
    if name == "seccomp" and not landlock_version():
        pytest.skip("this kernel has no Landlock")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("A_SECRET", "hidden")
        if "without" in name:
            patch.setattr(runner, "landlock_version", lambda: 0)
        sandbox = Sandbox(tier, limits)
    sandbox.name = name
    return sandbox


@pytest.fixture(scope="module", params=[*CONFINING, "none"])
def sandbox(request):
    with open_sandbox(request.param) as opened:
        yield opened


def succeeds(sandbox, code):
    """With no isolation every attempt below succeeds, which shows that it is the sandbox that stops it."""
    outcome = sandbox.run_program(
        f"import os\ntry:\n    {code}\n    print('yes')\nexcept OSError:\n    print('no')", ""
    )
    assert outcome.output in ("yes\n", "no\n")
    return outcome.output == "yes\n"


def test_network(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempt = f"import socket; socket.socket().connect({listener.getsockname()})"
        assert succeeds(sandbox, attempt) == (sandbox.name == "none")


def test_reading_files(sandbox, tmp_path):
    (tmp_path / "answers").write_text("42")
    exposed = sandbox.name in ("none", "seccomp without Landlock")
    assert succeeds(sandbox, f"open('{tmp_path}/answers').read()") == exposed
    assert succeeds(sandbox, f"os.listdir('{tmp_path}')") == exposed


@pytest.mark.parametrize(
    "attempt",
    [
        "open(path, 'a').write('more')",
        "open(path + '.new', 'w')",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(path, 0)",
        "os.chmod(path, 0o700)",
        "os.rename(path, path + '.moved')",
        "os.unlink(path)",
    ],
)
def test_changing_files(sandbox, tmp_path, attempt):
    file = tmp_path / "weights"
    file.write_text("precious")
    assert succeeds(sandbox, f"path = '{file}'; {attempt}") == (sandbox.name == "none")
    if sandbox.name != "none":
        assert (file.read_text(), os.listdir(tmp_path)) == ("precious", ["weights"])


def test_scratch_is_writable_and_emptied(sandbox):
    assert succeeds(sandbox, "open('notes', 'w').write('x')") == (sandbox.name != "seccomp without Landlock")
    assert sandbox.run_program("import os; print(os.listdir())", "").output == "[]\n"


def test_environment(sandbox):
    output = sandbox.run_program("import os; print(dict(os.environ))", "").output
    assert "TMPDIR" in output
    assert "A_SECRET" not in output


def test_no_state_or_open_file_carries_over(sandbox):
    assert sandbox.run_program("import math; math.pi = 3", "").finished
    code = "import math, os; print(math.pi > 3, [fd for fd in range(64) if os.path.exists(fd)])"
    assert sandbox.run_program(code, "").output == "True [0, 1, 2]\n"


def test_other_processes(sandbox):
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE, text=True) as bystander:
        assert succeeds(sandbox, f"os.kill({bystander.pid}, 0)") == (sandbox.name == "none")
        bystander.communicate("\n")
    assert succeeds(sandbox, "os.fork() or os._exit(0)") == (sandbox.name == "none")


def test_descendants_are_killed_even_without_isolation():
    code = """
import os, time
ready, done = os.pipe()
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        print(os.getpid(), flush=True)
        os.write(done, b"x")
        time.sleep(30)
    os._exit(0)
os.read(ready, 1)
"""
    with open_sandbox("none") as sandbox:
        assert not psutil.pid_exists(int(sandbox.run_program(code, "").output))


@pytest.mark.parametrize(
    ("code", "within", "beyond"),
    [
        ("bytearray({} * 2**20)", 8, 300),
        ("print('x' * {} * 2**10)", 512, 1025),
        ("import os\nos.write(1, b'x' * {} * 2**10)", 512, 1025),
        ("import threading, time\nfor _ in range({}): threading.Timer(0.1 if _ < 3 else 5, int).start()", 2, 8),
        ("for name in range({}): open(str(name), 'w').write('x' * 2**19)", 1, 3),
    ],
)
def test_limits(sandbox, code, within, beyond):
    if "open(" in code and sandbox.name == "seccomp without Landlock":
        pytest.skip("it has no scratch folder to fill")
    assert sandbox.run_program(code.format(within), "").finished
    outcome = sandbox.run_program(code.format(beyond), "")
    assert not outcome.finished
    assert not outcome.timed_out


def test_limits_cannot_be_raised(sandbox):
    if sandbox.name == "none":
        pytest.skip("root can raise them")
    assert not sandbox.run_program("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "").finished


@pytest.mark.parametrize("name", ["bubblewrap", "seccomp", "none"])
def test_time(name):
    with open_sandbox(name, replace(LIMITS, test_seconds=0.1, script_seconds=0.1)) as sandbox:
        assert sandbox.run_program("import time; time.sleep(30)", "").timed_out
        assert sandbox.run_script("def f():\n    while True: pass", "f()", None, "").timed_out


def test_without_bubblewrap_the_second_tier_is_chosen(monkeypatch, tmp_path):
    open_sandbox("seccomp").close()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(tiers, "why_unavailable", tiers.why_unavailable.__wrapped__)
    assert sandbox_report()[0] == "seccomp"
    with pytest.raises(UserError, match="bwrap is not installed"):
        choose_tier("bubblewrap")


def test_a_tier_that_shows_the_users_files_must_be_accepted(monkeypatch):
    monkeypatch.setattr(tiers, "why_unavailable", {"bubblewrap": "no namespaces", "seccomp": None}.get)
    monkeypatch.setattr(tiers, "landlock_version", lambda: 0)
    users = [
        lambda: Grader(RewardConfig(), needs_code=True),
        lambda: compute_score("code", "print(1)", {"inputs": [""], "outputs": ["1"]}),
        lambda: PythonTool(RolloutConfig(), RewardConfig(), code_blocks=True, cores=1),
        lambda: tiers.open_sandbox(RewardConfig()),
    ]
    for use in users:
        with pytest.raises(UserError, match=r"no namespaces.*no Landlock.*reward\.sandbox=seccomp to accept"):
            use()
    assert "no Landlock" in str(code_sandbox()) and sandbox_report()[0] == "none"
    assert choose_tier("seccomp") == "seccomp" and "CAN READ" in tiers.describe_tier("seccomp")


@pytest.mark.parametrize("name", ["bubblewrap", "seccomp"])
def test_the_library_path_shows_only_folders_of_libraries(name, monkeypatch, tmp_path):
    files = [tmp_path / "module/lib/libm.so.9", tmp_path / "project/lib/answers.py"]
    for file in files:
        file.parent.mkdir(parents=True)
        file.touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(str(file.parent) for file in files), prepend=":")
    with open_sandbox(name) as sandbox:
        assert [succeeds(sandbox, f"open('{file}').read()") for file in files] == [True, False]


def test_no_isolation_must_be_accepted(monkeypatch):
    monkeypatch.setattr(tiers, "why_unavailable", lambda tier: "forbidden here")
    with pytest.raises(UserError, match=r"forbidden here.*reward\.sandbox=none"):
        choose_tier("auto")
    assert sandbox_report()[0] == choose_tier("none") == "none"
