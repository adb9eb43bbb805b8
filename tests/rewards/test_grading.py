import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from pydantic import ValidationError

from prime_megatron.errors import RunError, UserError
from prime_megatron.rewards.failures import check_grades
from prime_megatron.rewards.grading import Grader
from prime_megatron.rewards.pool import available_cores
from prime_megatron.rewards.task import Grade
from prime_megatron.settings.reward import RewardConfig
from tests.rewards.support import boxed, eventually, fenced, gone, prompt, require_sandbox

SIGNATURE = "def score(data_source, solution_str, ground_truth, extra_info=None):\n"


def grader(needs_code=False, **settings):
    return Grader(RewardConfig(**{"workers": 1, **settings}), needs_code=needs_code)


def function(folder, body, head=SIGNATURE):
    (folder / "reward.py").write_text(head + textwrap.indent(textwrap.dedent(body), "    "))
    return f"{folder}/reward.py:score"


@pytest.fixture(scope="module")
def evaluating(tmp_path_factory):
    """Its function returns the value of the response."""
    head = "import os, sys, time, numpy\n" + SIGNATURE
    with grader(function=function(tmp_path_factory.mktemp("f"), "return eval(solution_str)", head)) as running:
        yield lambda expression, row=prompt("1"): running.submit(row, expression, False).result()  # noqa: B008


def test_wrong_score_and_last_number():
    with grader(wrong_score=-1, math_answer="last_number") as running:
        rows = [
            ("12", "3 times 4 is 12.", False),
            ("12", "12 or 13", False),
            ("12", "It is 12", True),
            (None, "1", False),
        ]
        grades = [running.submit(prompt(truth), *rest).result() for truth, *rest in rows]
    assert grades == [
        Grade(1, 1, "graded", answer="12"),
        Grade(-1, 0, "graded", answer="13"),
        Grade(-1, 0, "graded"),
        Grade(0, 0, "no_ground_truth"),
    ]


def test_content_and_ability_choose_the_verifier():
    require_sandbox()
    with grader(needs_code=True) as running:
        assert "sandbox: " in running.describe()
        code = running.submit(prompt({"inputs": [""], "outputs": ["3"]}, source="gsm8k"), fenced("print(3)"), False)
        math = running.submit(prompt("3", source="apps"), boxed(3), False)
        broken = running.submit(prompt("3", ability="code"), boxed(3), False)
        assert (code.result().acc, math.result().acc, broken.result().status) == (1, 1, "error")


def test_loading_a_library_is_not_charged_to_a_grading(tmp_path):
    with grader(math_timeout_seconds=0.25) as running:
        assert running.submit(prompt(r"\sqrt{4}"), boxed(2), False).result().acc == 1
    slow = function(tmp_path, "return 1", "import time\ntime.sleep(0.8)\n" + SIGNATURE)
    with grader(function=slow, function_timeout_seconds=0.25) as running:
        assert running.submit(prompt("1"), "", False).result().status == "graded"


@pytest.mark.parametrize(
    ("expression", "grade"),
    [
        ("0.25", Grade(0.25, None, "graded")),
        ("-1", Grade(-1, 0, "graded")),
        ("numpy.True_", Grade(1, 1, "graded")),
        ("{'score': 3, 'acc': False, 'pred': 7, 'other': open}", Grade(3, 0, "graded", answer="7")),
        ("not {'torch', 'sympy', 'pydantic', 'pytest'} & set(sys.modules)", Grade(1, 1, "graded")),
    ],
)
def test_results_of_a_function(evaluating, expression, grade):
    assert evaluating(expression) == grade


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("float('nan')", "not a finite number"),
        ("None", "not a finite number"),
        ("'1'", "not a finite number"),
        ("{'acc': 1}", "without 'score'"),
        ("{'score': 1, 'acc': 2}", "not in [0, 1]"),
        ("1 / 0", "ZeroDivisionError"),
        ("sys.exit(0)", "SystemExit"),
        ("os._exit(3)", "exit status 3"),
    ],
)
def test_failures_of_a_function_are_errors(evaluating, expression, message):
    grade = evaluating(expression)
    assert (grade.status, grade.acc) == ("error", 0)
    assert message in grade.error
    assert evaluating("1").acc == 1


def test_a_function_sees_the_row_even_without_ground_truth(evaluating):
    check = "(data_source, ground_truth, extra_info) == ('mine', None, {'index': 4})"
    assert evaluating(check, prompt(None, source="mine", index=4)) == Grade(1, 1, "graded")
    assert evaluating("1", prompt("1", unpicklable=lambda: None)).status == "error"


def test_workers_ignore_the_signals_that_stop_a_run(evaluating):
    pid = int(evaluating("os.getpid()").score)
    for number in (signal.SIGINT, signal.SIGTERM):
        os.kill(pid, number)
    assert evaluating("os.getpid()").score == pid
    assert os.getsid(pid) != os.getsid(0)


@pytest.mark.parametrize("head", ["def score(a, b, c):\n", "async def score(**row):\n"])
def test_other_signatures_and_module_names(tmp_path, monkeypatch, head):
    function(tmp_path, "return 0.5", head)
    # Earlier tests may have put folders on sys.path that have a reward.py of their own.
    (tmp_path / "reward.py").rename(tmp_path / "reward_by_module_name.py")
    monkeypatch.chdir(tmp_path)
    with grader(function="reward_by_module_name:score") as running:
        assert running.submit(prompt("1"), "", False).result().score == 0.5


def test_a_function_may_call_the_builtin_one_with_the_runs_settings(tmp_path):
    body = """
        from prime_megatron.rewards import compute_score
        return compute_score(data_source, solution_str, ground_truth, extra_info)
    """
    with grader(function=function(tmp_path, body), math_answer="last_number", wrong_score=-1) as running:
        scores = [running.submit(prompt("4"), "It is 4", truncated).result().score for truncated in (False, True)]
        assert scores == [1, -1]
        assert running.submit(prompt(float("nan")), "4", False).result().status == "error"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no file"),
        ("def other(): pass", "no function score .it has: other"),
        ("def score(:", "SyntaxError"),
        ("import not_installed_anywhere", "not_installed_anywhere"),
        ("def score(response): pass", "this one takes .response"),
    ],
)
def test_a_bad_function_is_refused_at_once(tmp_path, source, message):
    if source:
        (tmp_path / "reward.py").write_text(source)
    with pytest.raises(UserError, match=message):
        grader(function=f"{tmp_path}/reward.py:score")


def test_a_function_needs_a_name():
    with pytest.raises(ValidationError, match=r"file\.py:name"):
        RewardConfig(function="reward.py")


def test_cancelled_work_is_skipped_and_closing_does_not_wait(tmp_path):
    body = f"""
        import os, time
        open(f"{tmp_path}/" + solution_str, "w").close()
        while solution_str == "endless" or not os.path.exists("{tmp_path}/go"):
            time.sleep(0.01)
        return 1
    """
    with grader(function=function(tmp_path, body)) as running:
        names = ("first", "cancelled", "endless", "queued")
        first, cancelled, endless, queued = (running.submit(prompt("1"), name, False) for name in names)
        assert cancelled.cancel()
        (tmp_path / "go").touch()
        eventually((tmp_path / "endless").exists)
    assert (first.result().acc, endless.result().status, queued.cancelled()) == (1, "error", True)
    assert not (tmp_path / "cancelled").exists()


def test_endless_gradings_leave_no_process_or_descriptor(tmp_path):
    me = psutil.Process()
    before = set(me.children(recursive=True)), me.num_fds()
    body = "return 7 ** 7 ** 7 ** 7 if solution_str == 'endless' else 1"
    responses = ["endless" if index % 400 == 7 else "quick" for index in range(2000)]
    with grader(function=function(tmp_path, body), function_timeout_seconds=0.4, workers=2) as running:
        futures = [running.submit(prompt("1"), response, False) for response in responses]
        statuses = [future.result().status for future in futures]
    assert statuses == ["timeout" if response == "endless" else "graded" for response in responses]
    assert set(me.children(recursive=True)) <= before[0]
    assert me.num_fds() <= before[1]


@pytest.mark.parametrize("task", ["function", "auto", "none"])
def test_nothing_outlives_a_killed_trainer(tmp_path, task):
    if task == "auto":
        require_sandbox()
    stuck = function(tmp_path, "return 7 ** 7 ** 7 ** 7")
    settings = {"function": stuck} if task == "function" else {"sandbox": task, "test_timeout_seconds": 100}
    script = f"""
from prime_megatron.settings.reward import RewardConfig
from prime_megatron.data.prompt import Prompt
from prime_megatron.rewards.grading import Grader
row = Prompt([], "", "", "", dict(inputs=[""], outputs=[""]), None, dict())
grader = Grader(RewardConfig(workers=1, **{settings}), needs_code=True)
grader.submit(row, {fenced("while True: pass")!r}, False).result()
"""
    (tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", script], env={**os.environ, "TMPDIR": str(tmp_path / "tmp")}
    ) as trainer:
        descendants = []

        def one_is_stuck():
            descendants[:] = psutil.Process(trainer.pid).children(recursive=True)
            try:
                return any(process.cpu_times().user > 0.4 for process in descendants)
            except psutil.NoSuchProcess:
                return False

        try:
            eventually(one_is_stuck)
        finally:
            trainer.kill()
    eventually(lambda: all(map(gone, descendants)), seconds=20)
    assert not list((tmp_path / "tmp").iterdir())


def test_the_pool_follows_affinity_and_ranks():
    cores = os.sched_getaffinity(0)
    assert available_cores() == len(cores)
    with Grader(RewardConfig(), needs_code=False, ranks_on_node=2 * len(cores)) as running:
        assert running.describe().startswith("1 grading process a rank")
    os.sched_setaffinity(0, {min(cores)})
    try:
        with Grader(RewardConfig(), needs_code=False) as running:
            assert running.describe().startswith("1 grading process a rank")
    finally:
        os.sched_setaffinity(0, cores)


def test_a_run_stops_only_when_its_rewards_say_nothing():
    error, slow_grader = Grade(0, 0, "error", "KeyError: 1"), Grade(0, 0, "timeout", "TimeoutError: a limit")
    slow_program, wrong, unanswered = Grade(0, 0, "timeout"), Grade(0, 0, "graded"), Grade(0, 0, "no_ground_truth")
    for bearable in ([], [[error, wrong]], [[slow_program] * 4], [[slow_program] * 4, [wrong]], [[unanswered]] * 2):
        check_grades(bearable)
    with pytest.raises(RunError, match=r"(?s)3 of 4 gradings failed.*KeyError: 1"):
        check_grades([[error, error, slow_grader, wrong], [unanswered] * 5])
    with pytest.raises(RunError, match=r"All 4 gradings timed out .*reward\.test_timeout_seconds"):
        check_grades([[slow_program] * 2] * 2)
