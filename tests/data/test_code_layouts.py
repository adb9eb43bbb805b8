"""Code datasets as they are published. The rows in layouts/ are model-written."""

import base64
import json
import os
import pickle
import zlib
from pathlib import Path

import pytest

from prime_megatron.data import code_columns as code_columns
from prime_megatron.data.answers import solution_answer
from prime_megatron.data.stream import messages_for
from prime_megatron.errors import UserError
from prime_megatron.rewards import compute_score
from prime_megatron.rewards.math.extraction import marked_answer
from prime_megatron.settings.data import DataConfig
from tests.rewards.support import fenced, require_sandbox

SUM = "print(sum(map(int, input().split())))"
DOUBLE = "class Solution:\n    def f(self, n): return 2 * n"


def rows(name):
    return [json.loads(line) for line in (Path(__file__).parent / f"layouts/{name}.jsonl").read_text().splitlines()]


def packed(value, protocol=4):
    return base64.b64encode(zlib.compress(pickle.dumps(value, protocol))).decode()


def functional(given, output):
    return json.dumps([{"input": given, "output": output, "testtype": "functional"}])


LIVE = rows("livecodebench")[0]
LIVE_CALLS = LIVE | {"public_test_cases": functional("1", "2"), "metadata": '{"func_name": "f"}'}
# A row, a right program, and what the prompt has to tell.
CASES = {
    "MBPP": (rows("mbpp")[0], "def triple(n): return 3 * n", "assert triple(2) == 6"),
    "MBPP in full": (
        {"text": "Make a node.", "test_setup_code": "root = Node()", "test_list": ["assert root.size == 1"]},
        "class Node:\n    size = 1",
        "root.size",
    ),
    "KodCode": (rows("kodcode")[0], "def cube(v): return v**3", "cube(v)"),
    "KodCode V1": (
        {"question": "Cube it.", "solution": "", "test": rows("kodcode")[0]["test_code"], "test_info": [{"a": 1}]},
        "def cube(v): return v**3",
        "`cube`",
    ),
    "DeepCoder": (rows("deepcoder")[0], SUM, "standard input"),
    "DeepCoder's scripts": (rows("deepcoder")[1], "def twice(n): return 2 * n", "twice"),
    "DeepCoder's calls": (
        {"problem": "Q", "tests": json.dumps([{"type": "function_call", "fn_name": "f", "input": [2], "output": [4]}])},
        DOUBLE,
        "`f`",
    ),
    "DeepCoder's LiveCodeBench": (
        {"problem": "Q", "tests": functional("2", "4"), "metadata": {"func_name": "f"}},
        DOUBLE,
        "`f`",
    ),
    "DeepCoder's TACO": ({"problem": "Q", "tests": '{"inputs": ["1 2"], "outputs": ["3"]}'}, SUM, "standard input"),
    "Skywork": (rows("skywork-code")[0], DOUBLE, "Double n."),
    "LiveCodeBench": (LIVE, SUM, "Add two numbers."),
    "LiveCodeBench's calls": (LIVE_CALLS | {"private_test_cases": packed(functional("3", "6"))}, DOUBLE, "`f`"),
}


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("name", CASES)
def test_it_loads_with_no_options_and_tells_a_right_program_from_a_wrong_one(load, name, file):
    row, program, told = CASES[name]
    dataset = load([row], file)
    problem, _ = dataset.problem(0)
    prompt = messages_for(problem, DataConfig())[-1]["content"]
    assert (dataset.code_rows, dataset.missing_answers) == (1, 0) and told in prompt and "boxed" not in prompt
    require_sandbox()
    results = [compute_score("", fenced(code), problem.ground_truth) for code in (program, "pass")]
    assert [(result["status"], result["acc"]) for result in results] == [("graded", 1), ("graded", 0)]


@pytest.mark.parametrize("protocol", [0, 2, 3, 4, 5])
def test_private_tests_are_read_from_their_pickle(load, protocol):
    row = LIVE_CALLS | {"private_test_cases": packed(functional('"é"', "6"), protocol)}
    assert load([row]).problem(0)[0].ground_truth["inputs"] == ["1", '"é"']


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickles_code_never_runs_and_its_size_is_limited(load, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"line 1: .*something other than one string"):
        load([LIVE | {"private_test_cases": packed(MakesAFolder(str(tmp_path / "made")))}])
    assert not (tmp_path / "made").exists()
    with pytest.raises(UserError, match="neither JSON nor a compressed pickle"):
        load([LIVE | {"private_test_cases": "AAAA"}])
    monkeypatch.setattr(code_columns, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(UserError, match="more than the limit of 1,000 bytes"):
        load([LIVE | {"private_test_cases": packed("[]" + " " * 5000)}])


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
def test_placeholders_are_no_answer(load, file):
    assert load(rows("placeholders"), file).missing_answers == 2


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"question": "Add them.", "unit_tests": "assert add(1, 1) == 2"},
        {"question": "Add them.", "solution": "def add(a, b): return a + b"},
        {"question": "Write a function that adds two numbers.", "answer": "x"},
    ],
)
def test_a_row_that_looks_like_code_is_noted(load, row, file):
    assert any("look like code" in note and "math instruction: 1." in note for note in load([row], file).notes())
    for told in (row | {"ability": "code"}, {"question": "Define a function f(x) = x.", "answer": "1"}):
        assert not any("look like code" in note for note in load([told], file).notes())


def test_a_dot_among_decimal_commas_is_noted(load):
    (note,) = (note for note in load("question|answer\na|2,5\nb|1.250\nc|1.25\n", "a.csv").notes() if "ambig" in note)
    assert ": 1. The first: " in note and "line 3" in note
    assert not [note for note in load("question,answer\na,2.5\nb,1.250\n", "b.csv").notes() if "ambig" in note]


def test_the_reader_and_the_verifier_agree_on_boxes_and_on_what_is_code(load):
    assert solution_answer(r"So $\boxed 2 + x$.") == marked_answer(r"So $\boxed 2 + x$.") == "2 + x"
    assert not load([{"question": "Q", "answer": '{"x": 1}'}]).has_code
    assert compute_score("", r'\boxed{{"x": 1}}', '{"x": 1}')["acc"] == 1
