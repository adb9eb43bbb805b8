"""Model-labelled variations on the faults that users of other trainers report."""

import time
import tracemalloc

import pytest

from prime_megatron.data.prompt import Prompt
from prime_megatron.errors import UserError
from prime_megatron.rewards import compute_score
from prime_megatron.rewards.code.verifier import same_output
from prime_megatron.rewards.grading import Grader
from prime_megatron.settings.reward import RewardConfig
from tests.rewards.support import boxed, fenced, prompt, require_sandbox

EQUAL = [
    (r"6.02 \cdot 10^{23}", "6.02e23"),
    ("3e-4", "0.0003"),
    ("1.5×10⁻³", "1.5E-3"),
    (r"(2.5\times10^{-3}, 1)", "(2.5e-3, 1)"),
    ("2e-1", "-1+2e"),
    ("£1,250.50", "1250.5"),
    (r"\pounds 30", "30"),
    (r"\text{\$18}", "18"),
    (r"\textbf{42}", "42"),
    (r"\text{7 men}", "7"),
    (r"25^{\circ}\text{C}", "25"),
    ("25°C", "25"),
    ("60°", r"60^\circ"),
    (r"\frac{3}{4} \text{ of a cup}", "0.75"),
    (r"3\text{ cm}, 4\text{ cm}", "3, 4"),
    (r"9.8\ \text{m/s}^2", "9.8"),
    (r"40 \text{ percent}", r"40\%"),
    ("40%", "0.4"),
    ("x² + 1", "x^2+1"),
    ("2½", "2.5"),
    ("2π", r"2\pi"),
    ("√(x+1)", r"\sqrt{x+1}"),
    ("∛8", "2"),
    ("x ≤ 3", r"(-\infty, 3]"),
    ("∅", r"\{\}"),
    ("４２", "42"),
    ("-3 1/2", "-3.5"),
    (r"1.\overline{27}", r"\frac{14}{11}"),
    ("(B) 3/4", "0.75"),
    (r"\text{(B) } \frac{\sqrt2}{2}", r"\frac{1}{\sqrt2}"),
    (r"\textbf{(E)}\ 15\text{ cm}", "15"),
    ("B", r"\textbf{(B)}\ 9"),
    ("(B) 9.0", r"\textbf{(B)}\ 9"),
    (r"\text{7 PM}", "7:00 p.m."),
    (r"4:30 \text{ pm}", "4:30"),
    ("2:4", "1:2"),
    (r"x \le 0 \text{ or } x \ge 2", r"(-\infty,0]\cup[2,\infty)"),
    (r"x>3 \text{ or } x<-1", r"x<-1 \text{ or } x>3"),
    (r"x > 1 \text{ and } x < 4", "(1,4)"),
    (r"\{t \in \mathbb{R} : 0 < t \le 1\}", "(0,1]"),
    (r"\{x \mid x<0 \text{ or } x>1\}", r"(-\infty,0)\cup(1,\infty)"),
    (r"\{1,2\}", "2, 1"),
    (r"\frac12", "['0.5']"),
    ('{"x": 1}', '{"x": 1}'),
]
UNEQUAL = [
    (r"2.5\times10^{-4}", "2.5e-3"),
    (r"\text{3 dozen}", "3"),
    (r"2 \text{ thirds}", "2"),
    (r"\text{5 or more}", "5"),
    ("5 million", "5"),
    ("12.5%", "1.25"),
    ("(C) 13", "12"),
    ("(C) 13", "(C) 12"),
    ("(C) 12", "D"),
    ("(C) 12 or (D) 13", "C"),
    ("(C) (D)", "C"),
    ("(C), (D)", "C"),
    ("A. 7, B. 8", "A"),
    ("4:30", "2:15"),
    (r"\frac15", "1:05"),
    (r"0.\overline{3}", "0.3"),
    (r"x \le -1 \text{ or } x>3", r"(-\infty,-1)\cup(3,\infty)"),
    (r"\{x \mid x \ge 4\}", r"(4,\infty)"),
    (r"\{0, 1\}", "[0, 1]"),
    ("(1,2)", r"\{1,2\}"),
]
REPLIES = [
    (r"It is \boxed{4} or \boxed{5}.", "5", 0),
    (r"Either \(\boxed{4}\), or maybe \(\boxed{5}\).", "5", 0),
    ("\\boxed{4}\n\\boxed{5}", "5", 0),
    (r"\boxed{0.5} or \boxed{\frac12}", "1/2", 1),
    ("So \\boxed{5}.\n\n**Final Answer**\n\\boxed{5}", "5", 1),
    (r"The first is \boxed{2}. The other root is \boxed{-5}.", "-5, 2", 1),
    (r"Maybe \boxed{7}. The first is \boxed{2}. The other root is \boxed{-5}.", "-5, 2", 0),
    (r"Not \boxed{7}, I slipped. So $x_1 = \boxed{2}$, $x_2 = \boxed{-5}$", "-5, 2", 1),
    (r"$x = \boxed{2}$ and $y = \boxed{3}$", "(2, 3)", 1),
    (r"$x = \boxed{3}$ and $y = \boxed{2}$", "(2, 3)", 0),
    (r"Half is \boxed{600}, so it costs \boxed{1200}.", "1,200", 1),
    ("\\boxed{58}\n\nAnswer: it is 58 or 60 plants.", "58", 0),
    ("\\boxed{58}\n\nAnswer: the garden has 60 plants in 2 rows.", "58", 0),
    ("\\boxed{58}\n\nAnswer: see the box above.", "58", 1),
    ("\\boxed{58}\n\nAnswer: there is no solution.", "58", 0),
    ("\\boxed{\\frac12}\n\nAnswer: the chance is 1/2 for both of the 2 dice.", "0.5", 1),
    ("\\boxed{9}\n\n#### 🎉 Done", "9", 1),
    ("\\boxed{9}\n\n#### **2. Check**\nFine.", "9", 1),
    ("\\boxed{9}\n#### 10", "9", 0),
    ("#### Answer: 10", "10", 1),
    ("Final Answer: The final answer is B. I hope it is correct.", "B", 1),
    ("Answer: 2**3", "23", 0),
    (r"$\boxed 2 + x$", "x + 2", 1),
    ("<think>\\boxed{1}</think>\\boxed{2}<think>or \\boxed{2}", "2", 0),
    ("<think>\\boxed{2}</think>", "2", 0),
    ("<answer>\nThe answer is 7.\n</answer>", "7", 1),
    ("<answer>\\boxed{7}</answer>", "7", 1),
    ("<answer>Answer: 7</answer>", "7", 1),
    ("\\boxed{7} <answer>8</answer>", "7", 0),
    ("<answer>7", "7", 0),
    ("<answer>7 or 8</answer>", "7", 0),
]


@pytest.mark.parametrize(
    ("response", "truth", "acc"),
    [*((boxed(answer), truth, (answer, truth) in EQUAL) for answer, truth in EQUAL + UNEQUAL), *REPLIES],
)
def test_math(response, truth, acc):
    result = compute_score("math", response, truth)
    assert (result["status"], result["acc"]) == ("graded", acc)


@pytest.mark.parametrize("function", [None, "prime_megatron.rewards:compute_score"])
@pytest.mark.parametrize("mode", ["marked", "last_number"])
def test_thinking_that_the_template_opened_has_to_end(function, mode):
    opened = Prompt([0], "What is 2 + 4?<|assistant|><think>\n", "", "", "6", None, {})
    with Grader(RewardConfig(workers=1, function=function, math_answer=mode), needs_code=False) as grader:
        accs = [grader.submit(opened, text, False).result().acc for text in (boxed(6), f"7?</think>{boxed(6)}")]
    assert accs == [0, 1]


ADD = "def add(a, b):\n    return a + b"
SUM = "a, b = map(int, input().split())\nprint(a + b)"
CALLS, STDIN = {"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]}, {"inputs": ["1 2"], "outputs": ["3"]}


@pytest.mark.parametrize(
    ("response", "tests", "acc"),
    [
        (f"<think>{fenced(ADD)}", CALLS, 0),
        (f"{fenced(ADD)}</think>I cannot do it.", CALLS, 0),
        (f"{fenced(ADD)}No, better:\n```python\ndef add(a, b):\n    ret", CALLS, 0),
        (fenced(ADD) + fenced("def add(a, b):\n    return a +"), CALLS, 0),
        (fenced(ADD) + fenced("def add(a, b):\n    return a - b"), CALLS, 0),
        (fenced(ADD) + fenced(">>> add(1, 2)\n3"), CALLS, 1),
        (fenced(ADD) + fenced("from solution import add\nprint(add(1, 2))"), CALLS, 1),
        (fenced(ADD) + fenced("def test_add():\n    assert add(1, 1) == 2"), CALLS, 1),
        (fenced(ADD) + fenced("if __name__ == '__main__':\n    print(add(5, 6))"), CALLS, 1),
        (fenced(ADD) + fenced("print(add(*map(int, input().split())))"), STDIN, 1),
        (fenced("import operator as o") + fenced("def add(a, b):\n    return o.add(a, b)"), CALLS, 1),
        (fenced(SUM) + fenced("# Output:\n3"), STDIN, 1),
        (fenced(SUM) + fenced("a, b = map(int, input().split())"), STDIN, 1),
        (fenced(f"{SUM}\nprint('debug')") + fenced(SUM), STDIN, 1),
        (f"Draft:\n```python\na, b = (\nAgain.\n{fenced(SUM)}", STDIN, 1),
        (f"<answer>\n{SUM}\n</answer>", STDIN, 1),
        (fenced("ticks = '```'\n" + SUM), STDIN, 1),
    ],
)
def test_which_program_is_graded(response, tests, acc):
    require_sandbox()
    assert compute_score("code", response, tests)["acc"] == acc


HALF = """
class Odd(ValueError):
    pass
def even(n):
    return n % 2 == 0
def half(n):
    print("halving")
    if not even(n):
        raise Odd("an odd number")
    return n / 2
"""
SCRIPTS = {
    "functions": "def test_a():\n    assert half(0) == 0\ndef test_b():\n    assert half(4) == 2",
    "a class": "class TestHalf:\n    def setup_method(self): self.n = 4\n    def test(self): assert half(self.n) == 2",
    "unittest": "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(half(4), 2)",
    "a runner whose result is ignored": (
        "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(half(4), 2)\n"
        "unittest.main(argv=[''], exit=False)\nprint('done')"
    ),
    "subtests": (
        "import unittest\nclass T(unittest.TestCase):\n    def test(self):\n"
        "        with self.subTest(n=4): self.assertEqual(half(4), 2)"
    ),
    "parametrize": (
        "import pytest\nfrom solution import half\n@pytest.mark.parametrize('n, h', [(0, 0), (4, 2)])\n"
        "def test(n, h): assert half(n) == pytest.approx(h + 1e-9, abs=1e-6)\n"
        "if __name__ == '__main__':\n    pytest.main([__file__])"
    ),
    "raises": (
        "import pytest\nfrom solution import half, Odd\n"
        "def test():\n    with pytest.raises(Odd, match='odd n'): half(3)\n    with pytest.raises(ValueError): half(5)"
    ),
    "fixtures": (
        "import pytest, solution\n@pytest.fixture\ndef four(): return 4\n"
        "def test(four, capsys):\n    assert solution.half(four) == 2 and capsys.readouterr().out == 'halving\\n'"
    ),
    "a helper named like a test": "def test_case(n, h): assert half(n) == h\ntest_case(4, 2)",
    "check": "def check(candidate):\n    assert candidate(4) == 2",
    "check with no argument": "def check():\n    assert half(4) == 2",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_scripts_tests_are_run(name):
    require_sandbox()
    results = [compute_score("code", fenced(code), {"test": SCRIPTS[name]}) for code in (HALF, "half = abs", "pass")]
    assert [(result["status"], result["acc"]) for result in results] == [("graded", 1), ("graded", 0), ("graded", 0)]


def test_pytest_runs_under_seccomp_too():
    try:
        grader = Grader(RewardConfig(workers=1, sandbox="seccomp"), needs_code=True)
    except UserError as unavailable:
        pytest.skip(str(unavailable))
    with grader:
        row = prompt({"test": SCRIPTS["fixtures"]})
        assert [grader.submit(row, fenced(code), False).result().acc for code in (HALF, "half = abs")] == [1, 0]


@pytest.mark.parametrize(
    ("code", "script", "acc"),
    [
        ("import unittest\ndef f(): raise unittest.SkipTest", "def test_a(): assert f() == 1", 0),
        ("def f(): return 0\ndef test_a(): pass", "from solution import *\ndef test_a(): assert f() == 1", 0),
        ("def f(): return [2]\nsorted = lambda _: [1]", "from solution import *\nassert sorted(f()) == [1]", 0),
        ("def sum(a, b): return 0\nabs = lambda _: 0", "assert abs(sum(2, 5) - 7) < 1e-9", 0),
        ("class N:\n    __sub__ = __lt__ = lambda *_: 1\ndef f(): return N()", "assert f() - 3 < 2", 0),
        ("def test_prime(n): return n == 2", "from solution import test_prime\ndef test_a(): assert test_prime(2)", 1),
        (
            "from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\ndef f(): return P(1)",
            "assert isinstance(f(), P) and f() == P(1) and f() != P(2)",
            1,
        ),
        ("ANSWER = 42", "assert ANSWER == 42", 1),
    ],
)
def test_a_solution_passes_only_by_being_right(code, script, acc):
    require_sandbox()
    result = compute_score("code", fenced(code), {"test": script})
    assert (result["status"], result["acc"]) == ("graded", acc)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("assert 1 + 1 == 2", "never calls the solution"),
        ("from solution import add", "never calls the solution"),
        ("def verify():\n    assert add(1, 1) == 2", "never calls the solution"),
        ("def add(a, b): return a + b\ndef test(): assert add(1, 1) == 2", "never calls the solution"),
        ("import pytest\n@pytest.mark.skip\ndef test(): assert add(1, 1) == 2", "never calls the solution"),
        ("def test(numbers): assert add(*numbers) == 2", "no fixture 'numbers'"),
    ],
)
def test_a_script_that_would_pass_or_fail_any_program_is_an_error(script, message):
    require_sandbox()
    result = compute_score("code", fenced(ADD), {"test": script})
    assert (result["status"], result["acc"]) == ("error", 0) and message in result["error"]


def test_comparing_a_flood_stops_at_the_first_difference(monkeypatch):
    from prime_megatron.rewards.code import verifier

    flood, words = "10\n" * 5_000_000, []
    monkeypatch.setattr(verifier, "_same_word", lambda ours, theirs: words.append(ours) or ours == theirs)
    tracemalloc.start()
    assert not same_output(flood, "10\n10\n3\n") and not same_output(flood, "10")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(words) <= 5 and peak < 2 * len(flood)


def test_comparing_counts_toward_the_programs_limit(monkeypatch):
    from prime_megatron.rewards.code import verifier
    from prime_megatron.rewards.sandbox import open_sandbox

    require_sandbox()
    clock = iter(range(0, 10_000, 100))
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))
    with open_sandbox(RewardConfig()) as sandbox:
        grade = verifier.grade_program("print(1)", {"inputs": [""] * 4, "outputs": ["1"] * 4}, sandbox, RewardConfig())
    assert (grade.status, grade.acc) == ("timeout", 0.25)
