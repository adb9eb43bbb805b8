import json

import pytest

from prime_megatron.data.answers import final_answer, solution_answer
from prime_megatron.errors import UserError

TESTS = {"inputs": ["1\n", "2\n"], "outputs": ["2\n", "4\n"]}
CALLS = json.dumps({"fn_name": "double", "inputs": [[1]], "outputs": [2]})
SCRIPT = {"test": "def check(candidate): assert candidate(1) == 2", "entry_point": "Solution().double"}


def verl(truth, ability=None, prompt=({"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"})):
    return {"data_source": "s", "prompt": prompt, "ability": ability, "reward_model": {"ground_truth": truth}}


def contest(**groups):
    empty = {"input": [], "output": []}
    return {"description": "Q", "public_tests": empty, "private_tests": empty, "generated_tests": empty} | groups


LAYOUTS = {
    "verl": (verl("042", "MATH"), "042", "math"),
    "verl, a number": (verl(42), 42, None),
    "verl, a user's own": (verl({"target": 3, "numbers": [1, 2]}, "logic"), {"target": 3, "numbers": [1, 2]}, None),
    "Eurus code": (verl(json.dumps(TESTS), "code"), json.dumps(TESTS), "code"),
    "code with no ability": (verl(CALLS), CALLS, "code"),
    "code with no tests": (verl('{"inputs": [], "outputs": []}'), None, "code"),
    "GSM8K": ({"question": "Q", "answer": "2 * 600 = <<2*600=1200>>1200\n#### 1,200"}, "1200", "math"),
    "MATH": ({"problem": "Q", "solution": r"Not \boxed{1} but $\boxed{\frac{1}{2}}$."}, r"\frac{1}{2}", "math"),
    "AIME": ({"problem": "Q", "solution": r"\boxed{73}", "answer": "073"}, "073", "math"),
    "AMC": ({"problem": "Q", "answer": 27.0}, "27", "math"),
    "zero": ({"problem": "Q", "answer": 0}, "0", "math"),
    "PURE": ({"question": "Q", "answer": "null"}, None, None),
    "OlympiadBench": ({"question": "Q", "solution": ["..."], "final_answer": ["$2$", "$x^2$"]}, "2, x^2", "math"),
    "APPS": ({"question": "Q", "input_output": CALLS, "solutions": "[]"}, CALLS, "code"),
    "APPS with no tests": ({"question": "Q", "input_output": ""}, None, "code"),
    "CodeContests": (
        contest(
            public_tests={"input": ["1\n"], "output": ["2\n"]}, generated_tests={"input": ["2\n"], "output": ["4\n"]}
        ),
        TESTS,
        "code",
    ),
    "CodeContests with no tests": (contest(), None, "code"),
    "LeetCode": (
        {"query": "Q", "prompt": "import math", "input_output": [{"input": "1"}], **SCRIPT},
        SCRIPT | {"preamble": "import math"},
        "code",
    ),
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_recognised_by_its_columns(load, layout, name):
    row, truth, ability = LAYOUTS[layout]
    dataset = load([row], name)
    problem, _ = dataset.problem(0)
    assert (problem.question, problem.ground_truth, problem.ability) == ("Q", truth, ability)
    assert (dataset.missing_answers, dataset.has_code) == (truth is None, ability == "code")


def test_one_file_can_mix_layouts(load, pairs):
    assert pairs(load([row for row, _, _ in LAYOUTS.values()])) == [("Q", truth) for _, truth, _ in LAYOUTS.values()]


def test_columns_of_mixed_type_and_huge_integers_load(load, pairs):
    huge = "9" * 5000
    tests = f'{{"inputs": [[{huge}]], "outputs": [1], "fn_name": "f"}}'
    dataset = load(
        '{"question": "a", "answer": 7, "extra_info": {"index": 1}}\n'
        '{"question": "b", "answer": "x", "extra_info": {"split": [2]}}\n'
        f'{{"question": "c", "answer": {2**80}, "extra_info": null}}\n'
        f'{{"question": "d", "answer": {huge}, "level": 3}}\n'
        f"{json.dumps({'question': 'e', 'input_output': tests})}\n"
    )
    assert pairs(dataset) == [("a", "7"), ("b", "x"), ("c", str(2**80)), ("d", huge), ("e", tests)]
    assert [dataset.problem(row)[1] for row in range(4)] == [{"index": 1}, {"split": [2]}, {}, {"level": 3}]


def test_verls_layout_loads_from_json_in_cells(load):
    cell = '"[{""role"": ""user"", ""content"": ""Q""}]","{""ground_truth"": ""5""}"'
    problem, _ = load(f"prompt,reward_model\n{cell}\n", "a.csv").problem(0)
    assert (problem.messages, problem.ground_truth) == ([{"role": "user", "content": "Q"}], "5")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_columns_can_be_configured(load, name):
    row = {"Task": "Q", "question": "decoy", "answer": "decoy", "meta": {"gold": 5, "set": "mine"}, "kind": "code"}
    columns = {"question": "task", "answer": "meta.gold", "source": "meta.set", "ability": "kind"}
    assert load([row], name, columns=columns).problem(0)[0][:5] == ("Q", None, "5", "code", "mine")


def test_a_configured_column_that_is_absent_is_said(load):
    dataset = load([{"question": "Q", "answer": 1}], columns={"answer": "gold"})
    assert "(question -> answer; there is no 'gold' (data.columns.answer))" in dataset.notes()[0]
    with pytest.raises(UserError, match="columns task; there is no 'tsak'"):
        load([{"task": "Q"}], columns={"question": "tsak"})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Q"}, "no question among the columns text"),
        ({"question": 5}, "must be text or a list of messages"),
        ({"question": None}, "the question is empty"),
        (verl("1", prompt=[]), "the question is empty"),
        (verl("1", prompt=[{"role": "user", "content": " "}]), "the question is empty"),
        (verl("1", prompt=[{"role": "user", "content": None}]), "needs `role` and `content`"),
        (verl("1", prompt=[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "1"}]), "answer away"),
        (verl("1") | {"reward_model": 3}, "must be an object with 'ground_truth'"),
        (verl('{"inputs": ["1"], "outputs": ['), "the tests are not valid JSON"),
        ({"question": "Q", "input_output": '{"inputs": ["1", "2"], "outputs": ["1"]}'}, "2 inputs and 1 outputs"),
        ({"question": "Q", "input_output": "none"}, "need the lists"),
        (contest(public_tests={"input": ["1"], "output": []}), "1 inputs and 0 outputs"),
        ({"prompt": "Q", "completions": ["a"], "labels": [True]}, "`train-prm` reads"),
    ],
)
@pytest.mark.parametrize(("name", "place"), [("a.jsonl", "line 1"), ("a.parquet", "row 1")])
def test_a_bad_row_is_explained(load, row, message, name, place):
    with pytest.raises(UserError, match=f"{name}, {place}: .*{message}"):
        load([row], name)


@pytest.mark.parametrize(
    ("given", "answer"),
    [
        (1e-7, "0.0000001"),
        (100, "100"),
        (float("nan"), None),
        (" 27.00 ", "27"),
        ("1.25E+03", "1250"),
        ("2e+1", "2e+1"),
        ("−３", "-3"),
        ("1\xa0250", "1250"),
        ("x²", "x²"),
        ("1,250", "1,250"),
        ("work\n#### -3", "-3"),
        ("None", "None"),
        ("#DIV/0!", None),
        (["5"], "5"),
        (r"$\boxed{\{1, 2\}}$", r"\{1, 2\}"),
        (r"\boxed{1}, \boxed{2}", r"\boxed{1}, \boxed{2}"),
    ],
)
def test_answers_as_people_write_them(given, answer):
    assert final_answer(given) == answer


@pytest.mark.parametrize(
    ("solution", "answer"),
    [(r"So $\boxed 2$.", "2"), (r"\fbox{A}", "A"), ("34", "34"), ("This is the proof.", None), (r"\boxed{1", None)],
)
def test_a_solutions_answer(solution, answer):
    assert solution_answer(solution) == answer
