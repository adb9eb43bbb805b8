"""A user's class in its processes: what it may return, and how its instances end."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from prime_megatron.data.environment_class import environment_traits
from prime_megatron.data.prompt import Prompt
from prime_megatron.errors import UserError
from prime_megatron.rollout.environments.interface import EnvironmentFailure
from prime_megatron.rollout.environments.own import OwnEnvironment
from prime_megatron.settings.rollout import RolloutConfig

CLASSES = '''
import asyncio, json, os, subprocess, tempfile, time
from pathlib import Path

HERE = Path(__file__).parent


def start_sleepers():
    """Start a child, and a grandchild that has left its session and lost its parent."""
    (HERE / "pids" / str(subprocess.Popen(["sleep", "600"]).pid)).touch()
    subprocess.run(["sh", "-c", f"setsid sleep 600 & touch {HERE}/pids/$!"])
    (HERE / "pids" / str(os.getpid())).touch()


class Echo:
    def __init__(self):
        self.turns = []

    def step(self, text):
        self.turns.append(text)
        return json.loads(text)

    def grade(self):
        return json.loads(self.turns[-1])["reply"] if self.turns else 0


class Scored(Echo):
    def grade(self):
        return {"score": 0.5, "acc": 1, "turns": len(self.turns)}


class Untidy:
    def __init__(self):
        self.forgotten, self.itself = tempfile.TemporaryDirectory(dir=HERE / "folders"), self
        self.folder = tempfile.mkdtemp(dir=HERE / "folders")
        start_sleepers()

    def step(self, text):
        self.said = text
        if text == "hang":
            (HERE / "hanging").touch()
            time.sleep(600)
        if text == "crash":
            os._exit(0)
        return 1 / 0 if text == "raise" else text

    def close(self):
        os.rmdir(self.folder)
        if self.said == "linger":
            time.sleep(600)
        if self.said == "grumble":
            raise KeyError("no such container")


class Connected:
    async def step(self, text):
        self.loop = getattr(self, "loop", asyncio.get_running_loop())
        self.log = getattr(self, "log", [])
        try:
            await asyncio.sleep(float(text))
        finally:
            self.log.append(self.loop is asyncio.get_running_loop())
        return "ok"

    async def grade(self):
        self.loop.call_later(0.05, (HERE / "between-turns").touch)
        return self.loop is asyncio.get_running_loop()

    async def close(self):
        (HERE / "log").write_text(json.dumps([*self.log, self.loop is asyncio.get_running_loop()]))


class SlowToClose:
    def step(self, text):
        (HERE / "pids" / str(os.getpid())).touch()
        return str(len(os.listdir(HERE / "pids")))

    def close(self):
        time.sleep(0.1)
        (HERE / "pids" / str(os.getpid())).unlink()
'''
KILLED = """
import sys
from prime_megatron.data.prompt import Prompt
from prime_megatron.rollout.environments.own import OwnEnvironment
from prime_megatron.settings.rollout import RolloutConfig

environment = OwnEnvironment(RolloutConfig(environment=sys.argv[1], environment_timeout_seconds=60))
episodes = [environment.open(Prompt([0], "", "", "", None, None, {}), 0) for _ in range(6)]
for episode, text in zip(episodes, ["go"] * 5 + ["hang"]):
    episode.step([text], False)
"""
PROMPT = Prompt([0], "", "", "", None, None, {})


def write_classes(folder, more=""):
    (folder / "pids").mkdir()
    (folder / "folders").mkdir()
    (folder / "classes.py").write_text(CLASSES + more)
    return folder / "classes.py"


def start(folder, name, **settings):
    return closing(OwnEnvironment(RolloutConfig(environment=f"{write_classes(folder)}:{name}", **settings)))


def alive(folder):
    return [pid for pid in os.listdir(folder / "pids") if Path("/proc", pid).exists()]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    with start(tmp_path_factory.mktemp("echo"), "Echo") as environment:
        yield environment


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        ("Go on.", (["Go on."], None)),
        (None, (None, None)),
        ({"reply": ""}, ([""], None)),
        ({"reply": "Go on.", "reward": -2}, (["Go on."], -2.0)),
        ({"reply": None, "reward": 0.5}, (None, 0.5)),
    ],
)
def test_step_gives_a_reply_and_perhaps_a_reward(echo, returned, expected):
    with closing(echo.open(PROMPT, 0)) as episode:
        assert episode.step([json.dumps(returned)], False) == expected


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (["Go on.", 1], "text or None, or a dict"),
        ({"reward": 1}, "must have the key 'reply'"),
        ({"reply": "a", "done": True}, r"takes no other; it has \['reply', 'done'\]"),
        ({"reply": 7}, "reply must be text or None, and is 7"),
        *(({"reply": "a", "reward": bad}, "must be a finite number") for bad in ("1", [1], float("nan"), 1e31)),
    ],
)
def test_a_bad_result_of_step_is_a_failure_that_says_why(echo, returned, message):
    with closing(echo.open(PROMPT, 0)) as episode, pytest.raises(EnvironmentFailure, match=message):
        episode.step([json.dumps(returned)], False)


def test_a_bad_grade_is_a_failure_that_says_why(echo):
    with closing(echo.open(PROMPT, 0)) as episode, pytest.raises(EnvironmentFailure, match=r"grade\(\) returned 'won'"):
        episode.grade(['{"reply": "won"}'])


def test_grade_sees_each_turn_once(tmp_path):
    with start(tmp_path, "Scored") as environment:
        assert environment.grades
        stepped, new = environment.open(PROMPT, 0), environment.open(PROMPT, 0)
        stepped.step(['"a"'], False)
        grade = stepped.grade(['"a"', '"b"'])
        assert (grade.score, grade.acc, grade.components) == (0.5, 1, {"turns": 2})
        assert new.grade([]).components == {"turns": 0}


def test_folders_and_processes_go_with_their_instance_however_it_ends(tmp_path):
    with start(tmp_path, "Untidy", environment_timeout_seconds=60) as environment, ThreadPoolExecutor() as threads:
        *finished, failed, aborted, left_open = [environment.open(PROMPT, 0) for _ in range(15)]
        for episode in [*finished, left_open]:
            episode.step(["go"], False)
        with pytest.raises(EnvironmentFailure, match="ZeroDivisionError"):
            failed.step(["raise"], False)
        threads.submit(aborted.step, ["hang"], False)
        wait_until((tmp_path / "hanging").exists)
        assert len(os.listdir(tmp_path / "folders")) == 30 and len(alive(tmp_path)) == 45
        for episode in [*finished, failed, aborted]:
            episode.close()
        wait_until(lambda: len(alive(tmp_path)) == 3)
        assert len(os.listdir(tmp_path / "folders")) == 2
    assert not os.listdir(tmp_path / "folders") and not alive(tmp_path)


def test_the_processes_of_a_crashed_instance_end_and_those_of_others_do_not(tmp_path):
    with start(tmp_path, "Untidy") as environment:
        environment.open(PROMPT, 0).step(["go"], False)  # dropping an episode closes its socket, which ends it too
        wait_until(lambda: not alive(tmp_path))
        (other := environment.open(PROMPT, 0)).step(["go"], False)
        others = alive(tmp_path)
        with pytest.raises(EnvironmentFailure, match="process died"):
            environment.open(PROMPT, 0).step(["crash"], False)
        wait_until(lambda: sorted(alive(tmp_path)) == sorted(others))
        assert len(others) == 3 and other.step(["go", "on"], False).replies == ["on"]


@pytest.mark.parametrize(("text", "warning"), [("linger", "had not closed within"), ("grumble", "no such container")])
def test_a_close_that_hangs_or_fails_is_reported_once(tmp_path, capfd, text, warning):
    with start(tmp_path, "Untidy", environment_timeout_seconds=2) as environment:
        episodes = [environment.open(PROMPT, 0) for _ in range(2)]
        for episode in episodes:
            episode.step([text], False)
    errors = capfd.readouterr().err
    assert not alive(tmp_path) and warning in errors and errors.count("Warning: rollout.environment") == 1


def test_a_killed_run_leaves_no_process_and_no_folder(tmp_path):
    file = write_classes(tmp_path, "start_sleepers()\nshared = tempfile.TemporaryDirectory(dir=HERE / 'folders')\n")
    with subprocess.Popen([sys.executable, "-c", KILLED, f"{file}:Untidy"], start_new_session=True) as run:
        try:
            wait_until((tmp_path / "hanging").exists)
            assert len(alive(tmp_path)) == 3 * (6 + 1) and len(os.listdir(tmp_path / "folders")) == 2 * 6 + 1
        finally:
            os.killpg(run.pid, signal.SIGKILL)

    def running(pid):  # the host's new parent may be slow to reap it
        return subprocess.run(["grep", "-qs", r"^State:\s[^Z]", f"/proc/{pid}/status"], check=False).returncode == 0

    wait_until(lambda: not any(map(running, alive(tmp_path))))
    assert not os.listdir(tmp_path / "folders")


def test_async_methods_share_one_loop_even_after_a_time_out(tmp_path):
    with start(tmp_path, "Connected", environment_timeout_seconds=1) as environment:
        episode = environment.open(PROMPT, 0)
        assert episode.grade(["0", "0"]).acc == 1
        wait_until((tmp_path / "between-turns").exists)
        with pytest.raises(EnvironmentFailure, match="took longer"):
            episode.step(["0", "0", "600"], False)
    assert json.loads((tmp_path / "log").read_text()) == [True] * 4


def test_instances_that_are_slow_to_close_do_not_pile_up(tmp_path):
    with start(tmp_path, "SlowToClose", environment_workers=2) as environment:
        for _ in range(8):
            with closing(environment.open(PROMPT, 0)) as episode:
                assert int(episode.step(["go"], False).replies[0]) <= 2
    assert not os.listdir(tmp_path / "pids")


def test_traits_are_read_in_another_process(tmp_path, capfd):
    file = tmp_path / "shop.py"
    file.write_text(
        "import os; os.environ['SHOP'] = 'open'; print('Welcome')\n"
        "class Shop:\n    tools = [{'name': 'buy'}]\n    def step(self, text): ...\n"
        "class Names(Shop):\n    tools = ['buy']\n"
    )
    traits = environment_traits(RolloutConfig(environment=f"{file}:Shop"))
    assert traits == (False, ({"type": "function", "function": {"name": "buy"}},))
    assert "SHOP" not in os.environ and not capfd.readouterr().out
    with pytest.raises(UserError, match=r"must be a list of JSON schemas, each with a name, and is \['buy'\]"):
        environment_traits(RolloutConfig(environment=f"{file}:Names"))
