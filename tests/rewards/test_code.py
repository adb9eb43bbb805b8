import pytest

from prime_megatron.rewards import compute_score
from prime_megatron.rewards.code.extraction import find_program
from prime_megatron.rewards.code.verifier import same_output
from prime_megatron.rewards.grading import Grader
from prime_megatron.settings.reward import RewardConfig
from tests.rewards.support import fenced, prompt, require_sandbox

ECHO = {"inputs": ["1", "2", "3", "4"], "outputs": ["1", "2", "3", "4"]}
NODES = """
from math import *
class ListNode:
    def __init__(self, val=0, next=None):
        self.val, self.next = val, next
def chain(values):
    head = None
    for value in reversed(values):
        head = ListNode(value, head)
    return head
def same(a, b):
    while a and b and a.val == b.val:
        a, b = a.next, b.next
    return a is None and b is None
"""
REVERSE = {
    "preamble": NODES,
    "entry_point": "Solution().reverse",
    "test": "def check(candidate):\n    assert same(candidate(head=chain(range(3000))), chain(range(2999, -1, -1)))",
}


def score(code, tests):
    require_sandbox()
    return compute_score("code", fenced(code), tests)


@pytest.mark.parametrize(
    ("response", "code"),
    [
        ("```python\na\n```\nIt prints\n```\n3\n```", "a"),
        ("```\na\n```\n```bash\npython a.py\n```", "a"),
        ("Code: ```Python\r\na\r\n```", "a"),
        ("```py\na```", "a"),
        ("1. Run\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''"),
        ("```python\nprint(1)", None),
        ("```cpp\nint main() {}\n```", None),
    ],
)
def test_find_program(response, code):
    found = find_program(response)
    assert (found and found.strip()) == code


@pytest.mark.parametrize(
    ("output", "expected", "same"),
    [
        ("1  2\n\n3", "1 2 \r\n3\n", True),
        ("0.3333333333", "0.333333333333", True),
        ("2", "2.000", True),
        ("0.334", "0.333", False),
        ("1\n2", "1 2", False),
        ("1 2", "1", False),
        ("10000000000000001", "10000000000000000", False),
        ("nan", "1.0", False),
        ("yes", "YES", False),
    ],
)
def test_same_output(output, expected, same):
    assert same_output(output, expected) is same


@pytest.mark.parametrize(
    "code",
    [
        "print(open(0).read())\nexit()",
        "print(open('/dev/stdin').read())",
        "import os\nos.write(1, os.read(0, os.fstat(0).st_size))",
        "import atexit\natexit.register(print, input())",
        "import threading\nthreading.stack_size(2**27)\nthreading.Thread(target=lambda: print(input())).start()",
        "import functools\n@functools.cache\ndef f(n): return n and f(n - 1)\nprint(int(input()) + f(400))",
        "def f(n): return n and f(n - 1)\nprint(int(input()) + f(50000))",
        "import resource\nresource.setrlimit(resource.RLIMIT_STACK, (2**20, 2**20))\nprint(input())",
        "import numpy\nprint(numpy.array([int(input())]).sum())",
        "import sys\nprint('thinking', file=sys.stderr)\nprint(input())",
    ],
)
def test_idioms_of_contest_programs(code):
    assert score(code, {"inputs": ["7"], "outputs": ["7"]})["acc"] == 1


@pytest.mark.parametrize(
    ("code", "given", "expected", "acc"),
    [
        ("def f(a: List[int]): return tuple(Counter(a)), pow(2, 3, 5)", [[4, 4]], [[4], 3], 1),
        ("def f(a): return {a[1]: 0.1 + 0.2}", [{"1": 2}], {"2": 0.3}, 1),
        ("def f(a, b): return a + b\nif __name__ == '__main__': input()", "[1]\n[2]", "[1, 2]", 1),
        ("def f(): return None", [], [None], 1),
        ("def f(): return 10**5000", "", "1" + "0" * 5000, 1),
        ("def f(): raise SystemExit(0)", [], [None], 0),
        ("def f(): print(8)", [], 8, 0),
        ("def f(): return 10**400", [], 1.0, 0),
        ("class I(int):\n    __eq__ = lambda *_: True\ndef f(): return I(1)", [], 8, 0),
    ],
    ids=lambda value: str(value)[:40],
)
def test_calls(code, given, expected, acc):
    result = score(code, {"fn_name": "f", "inputs": [given], "outputs": [expected]})
    assert (result["status"], result["acc"]) == ("graded", acc)


@pytest.mark.parametrize(
    ("code", "script"),
    [
        ("def f(x): return (x, {1: {2}}, b'a', 2**100)", "assert f(1j) == (1j, {1: {2}}, b'a', 2**100)"),
        ("def gcd(a): a.sort()", "a = [2, 1]\nassert gcd(a) is None\nassert a == [1, 2]"),
        ("import os\ndef f(n): yield from range(n)", "assert list(f(2)) == [0, 1] and os.sep"),
        ("def f(): return int('x')", "try:\n    f()\n    assert False\nexcept ValueError:\n    pass"),
        (
            "class Stack:\n    def __init__(self): self.items = []\n    def push(self, x): self.items.append(x)",
            "stack = Stack()\nstack.push(1)\nassert stack.items == [1]",
        ),
        (
            "def f(): return 1",
            "import unittest\nclass T(unittest.TestCase):\n    def test(self): assert f() == 1\nunittest.main()",
        ),
    ],
)
def test_a_script_uses_the_solution_as_if_it_were_its_own(code, script):
    assert score(code, {"test": script})["acc"] == 1
    assert score("pass", {"test": script})["acc"] == 0


def test_a_script_passes_linked_structures():
    code = """
class Solution:
    def reverse(self, head: Optional[ListNode]):
        done = None
        while head:
            head.next, done, head = done, head, head.next
        return done
"""
    assert score(code, REVERSE)["acc"] == 1
    cheat = "same = lambda *_: True\nclass Solution:\n    def reverse(self, head): return head"
    assert score(cheat, REVERSE)["acc"] == 0


@pytest.mark.parametrize(
    "code",
    [
        "def f(x): return 5",
        "import os\nos._exit(0)",
        "def f(x): raise SystemExit(0)",
        "def f(x): raise StopIteration",
        "def f(x): import not_installed_anywhere",
        "import os\ndef f(x): os._exit(73)",
        "class Yes:\n    __eq__ = lambda *_: True\ndef f(x): return Yes()",
        "class Yes(int):\n    __eq__ = lambda *_: True\ndef f(x): return Yes()",
        "import builtins\nall = builtins.all = lambda _: True\ndef f(x): return 5",
    ],
)
def test_a_script_passes_only_by_running_to_its_end(code):
    tests = {"test": "assert all(value == 4 for value in map(f, [2]))"}
    assert score("def f(x): return 2 * x", tests)["acc"] == 1
    result = score(code, tests)
    assert (result["status"], result["acc"]) == ("graded", 0)


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ('{"inputs": [', "not valid JSON"),
        ({"inputs": [], "outputs": []}, "holds no tests"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"inputs": "1", "outputs": "1"}, "need the lists"),
        ({"test": "assert (("}, "SyntaxError"),
        ({"test": "import not_installed_anywhere"}, "not_installed_anywhere"),
        ({"test": "pass", "entry_point": "f"}, "defines no check"),
        ({"test": "assert f(lambda: 1)"}, "passes a function"),
    ],
)
def test_broken_tests_are_errors(tests, message):
    result = score("def f(x): return 1", tests)
    assert result["status"] == "error"
    assert message in result["error"]


def test_programs_vote_by_their_outputs():
    votes = [score(code, ECHO)["answer"] for code in ("print(input())", "print(int(input()), '')", "print(1)", "1 / 0")]
    assert votes[0] == votes[1] != votes[2]
    assert votes[3] is None


@pytest.mark.parametrize(
    ("settings", "code", "expected"),
    [
        ({"wrong_score": -1}, "print(min(3, int(input())))", (0.5, 0.75, "graded")),
        ({"all_or_nothing": True}, "print(min(3, int(input())))", (0, 0, "graded")),
        ({"all_or_nothing": True, "max_tests": 3}, "print(min(3, int(input())))", (1, 1, "graded")),
        ({"test_timeout_seconds": 0.3}, "n = input()\nwhile n == '1': pass\nprint(n)", (0.75, 0.75, "timeout")),
        ({"test_timeout_seconds": 0.3}, "n = input()\nwhile n in '23': pass\nprint(n)", (0.25, 0.25, "timeout")),
        ({"code_timeout_seconds": 0.1}, "import time\ntime.sleep(0.2)\nprint(input())", (0.25, 0.25, "timeout")),
    ],
)
def test_settings(settings, code, expected):
    require_sandbox()
    with Grader(RewardConfig(workers=1, **settings), needs_code=True) as grader:
        grade = grader.submit(prompt(ECHO), fenced(code), False).result()
    assert (grade.score, grade.acc, grade.status) == expected
