"""Lists and dicts in CSV cells, as the real pandas writes them."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prime_megatron.data.code_tests import read_tests
from prime_megatron.data.reprs import parse_nested, parse_repr
from prime_megatron.data.stepwise import load_stepwise
from prime_megatron.data.values import BadRow
from prime_megatron.errors import UserError

pd = pytest.importorskip("pandas")

MESSAGES = [{"role": "system", "content": 'It\'s "so"\n\\frac é'}, {"role": "user", "content": "1, 2, ..., 9?"}]
TESTS = {"inputs": ["1 2\n", "3 4\n"], "outputs": ["3", "7"]}
TABLES = {
    "verl": {"prompt": MESSAGES, "reward_model": {"ground_truth": "[1, 2]"}, "extra_info": {"ids": [1, 2], "a": None}},
    "verl's tests": {"prompt": MESSAGES, "reward_model": {"ground_truth": json.dumps(TESTS)}},
    "tests as the answer": {"question": "Add.", "answer": TESTS},
    "calls": {"question": "Add.", "input_output": {"fn_name": "f", "inputs": [[1, 2], [3, 4]], "outputs": [3, 7]}},
    "cases": {"question": "Add.", "tests": [{"input": "1", "output": "2"}, {"input": "3", "output": "4"}]},
    "CodeContests": {"description": "Add.", "public_tests": {"input": ["1", "2"], "output": ["3", "4"]}},
    "OlympiadBench": {"question": "Roots?", "final_answer": ["$1$", "$\\frac{1}{2}$"]},
    "an answer's parts": {"question": "Roots?", "answer": ["1", "2"]},
    "mbpp": json.loads((Path(__file__).parent / "layouts/mbpp.jsonl").read_text().splitlines()[0]),
}


@pytest.fixture(params=["lists", "arrays"])
def as_csv(request, write):
    """A frame that was read from parquet holds numpy arrays, which print without commas."""
    if request.param == "lists":
        return lambda rows: pd.DataFrame(rows).to_csv(index=False)
    return lambda rows: pd.read_parquet(write(rows, "frame.parquet")).to_csv(index=False)


@pytest.mark.parametrize("name", TABLES)
def test_a_table_from_pandas_gives_the_problems_that_it_was_made_from(name, as_csv, load):
    def understood(dataset):
        problem, extra_info = dataset.problem(0)
        truth = read_tests(problem.ground_truth) or problem.ground_truth
        return problem._replace(ground_truth=truth), extra_info if "verl" in name else None

    assert understood(load(as_csv([TABLES[name]]), "set.csv")) == understood(load([TABLES[name]]))


def test_steps_and_labels(as_csv, write):
    rows = [{"prompt": "Why?", "completions": ["It's 1.", "So it's 2."], "labels": [True, False]}]
    (solution,) = load_stepwise([write(as_csv(rows), "steps.csv")])
    assert (solution.steps, solution.labels) == (["It's 1.", "So it's 2."], [True, False])


@pytest.mark.parametrize("text", ["[1, 2]", "[0, 1)", "[1 2]", "[-1,1]", "{1, 2}", "{'x': 1}", "[True, False]", "[a']"])
def test_an_answer_stays_the_text_that_it_is(text, as_csv, load, pairs):
    rows = [{"question": "[2 points] {x} is?", "answer": text}]
    assert pairs(load(as_csv(rows), "set.csv")) == [("[2 points] {x} is?", text)]


def test_tests_that_numpy_cut_short_are_refused_and_an_unused_column_is_not(load):
    many = np.array(["1"] * 1001, dtype=object)
    frame = pd.DataFrame([{"question": "Echo.", "answer": {"inputs": many, "outputs": many}}])
    with pytest.raises(UserError, match=r"line 2: the tests are cut short.*parquet"):
        load(frame.to_csv(index=False), "set.csv")
    assert len(load(frame.rename(columns={"answer": "notes"}).to_csv(index=False), "set.csv")) == 1


def test_printed_tests_are_tests_in_any_format(load):
    assert read_tests(load([{"question": "Add.", "answer": repr(TESTS)}]).problem(0)[0].ground_truth) == TESTS


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(values, max_size=3))
def test_a_printed_list_reads_back(value):
    assert parse_repr(repr(value)) == value


def test_numpy_scalars_and_broken_text():
    assert parse_nested(repr([np.int64(1), np.str_("a"), np.True_, np.nan])) == [1, "a", True, None]
    for text in ("['a'", "['a']]", "{'a'}", "[exit()]", "['a': 1]", "['\\ud800']", "[" * 5000 + "'a'" + "]" * 5000):
        with pytest.raises(BadRow):
            parse_nested(text)
