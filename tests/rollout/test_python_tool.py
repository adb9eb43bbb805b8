"""What the Python tool replies, from the real sandbox."""

import socket
from contextlib import closing, contextmanager

import pytest

from prime_megatron.data.prompt import Prompt
from prime_megatron.rewards.sandbox import sandbox_report
from prime_megatron.rollout.environments.python import PythonTool
from prime_megatron.settings.reward import RewardConfig
from prime_megatron.settings.rollout import RolloutConfig

pytestmark = pytest.mark.skipif(sandbox_report()[0] == "none", reason="needs a sandbox")


@contextmanager
def python_tool(seconds):
    config = RolloutConfig(environment_timeout_seconds=seconds, environment_workers=1, max_reply_characters=200)
    with closing(PythonTool(config, RewardConfig(), code_blocks=True, cores=1)) as tool:
        yield (
            lambda code, last=False: (
                tool.open(Prompt([0], "", "", "", None, None, {}), 0)
                .step(["", f"```python\n{code}\n```" if code else "Done."], last)
                .replies
            )
        )


@pytest.fixture(scope="module")
def ask():
    with python_tool(seconds=30) as ask:
        yield ask


@pytest.mark.parametrize(
    ("code", "reply"),
    [
        ("print(6 * 7)", "42"),
        ("x = 6\nx * 7", "42"),
        ("import sympy\nsympy.sqrt(8)", "2*sqrt(2)"),
        ("x = 1", "The program printed nothing."),
        ("import sys\nprint('a')\nprint('b', file=sys.stderr)\nsys.exit(3)", "a\nb"),
        ("print('a' * 1000 + 'z')", "a" * 100 + "\n[801 characters left out]\n" + "a" * 99 + "z"),
        ("import os\n_ = os.write(1, b'\\xff')", "\ufffd"),
    ],
)
def test_replies(ask, code, reply):
    assert ask(code) == [reply]


def test_a_program_that_runs_out_of_time_keeps_its_output():
    with python_tool(seconds=1) as ask:
        assert ask("print('so far')\nwhile True: pass") == ["so far\nTimeoutError: the program ran for more than 1 s."]
        assert ask("print(6 * 7)") == ["42"]  # the next call still works


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("print(1)\n1 / 0", "ZeroDivisionError: division by zero"),
        ("def (", "SyntaxError: invalid syntax"),
        ("x", "NameError: name 'x' is not defined"),  # an earlier call has set it
        ("input()", "EOFError: EOF when reading a line"),
        ("import os\nos.abort()", "output or threads."),
        ("while True: print('x' * 10**6)", "output or threads."),
    ],
)
def test_a_programs_failure_is_a_reply(ask, code, ending):
    (reply,) = ask(code)
    assert reply.endswith(ending) and "jobs.py" not in reply and len(reply) < 400


def test_a_turn_without_a_call_and_the_last_one_end_the_response(ask):
    assert ask("") is None and ask("print(1)", last=True) is None


def test_a_program_has_no_network(ask):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (reply,) = ask(f"import socket\nsocket.socket().connect({listener.getsockname()})\nprint('connected')")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "Error" in reply
