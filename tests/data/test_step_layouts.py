"""Raw Math-Shepherd, RLHFlow and PRMBench rows, and soft labels."""

import json
from pathlib import Path

import pandas as pd
import pytest

from prime_megatron.data.stepwise import holds_steps, load_stepwise
from prime_megatron.errors import UserError

LAYOUTS = Path(__file__).with_name("layouts")
QUESTIONS = ["Add 5 to 12 and double it.", "Take 4 from 9 and triple it.", "Halve 8 and add 1."]
STEPS = [["12 + 5 = 17.", "17 * 2 = 34."], ["9 - 4 = 6.", "6 * 3 = 18."], ["8 / 2 = 4.", "4 + 1 = 6."]]
LABELS = [[True, True], [False, False], [True, False]]


def load(tmp_path, row):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    [solution] = load_stepwise([str(tmp_path / "rows.jsonl")])
    return solution.prompt, solution.steps, solution.labels


def conversation(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"conversations": [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("name", ["math-shepherd-raw", "rlhflow", "prmbench"])
def test_the_same_solutions_in_each_layout(tmp_path, name, suffix):
    rows = [json.loads(line) for line in (LAYOUTS / f"prm-{name}.jsonl").read_text("utf-8").splitlines()]
    path, table = tmp_path / f"rows.{suffix}", pd.DataFrame(rows)
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    solutions = load_stepwise([str(path)])
    numbered = [[f"Step {number}: {step}" for number, step in enumerate(steps, 1)] for steps in STEPS]
    assert [each.prompt for each in solutions] == QUESTIONS and [each.labels for each in solutions] == LABELS
    assert [each.steps for each in solutions] == (numbered if name == "math-shepherd-raw" else STEPS)
    assert all(map(holds_steps, rows)) and not holds_steps(conversation("Hi", "Hello"))


def test_math_shepherds_signs_are_those_at_the_tags(tmp_path):
    text = "Скидки: 3 - 1? Step 1: 3 -\n1 = +2 {}\nStep 2: x + {}"
    row = {"input": text.format("ки", "ки"), "label": text.format("-", "+")}
    assert load(tmp_path, row) == ("Скидки: 3 - 1?", ["Step 1: 3 -\n1 = +2", "Step 2: x +"], [False, True])


@pytest.mark.parametrize(
    ("question", "step"),
    [("It is 3. How many? Be brief.", "Step 1: Why? 3. So 3."), ("It is 3. How many?", "First, count. It is 3.")],
)
def test_rlhflows_first_turn_is_split_where_the_question_ends(tmp_path, question, step):
    assert load(tmp_path, conversation(f"{question} {step}", "-")) == (question, [step], [False])


def test_soft_labels_and_signs(tmp_path):
    row = {"prompt": "Q", "completions": list("abcde"), "labels": [1.0, 0.875, "+", 0.25, "-"]}
    assert load(tmp_path, row)[2] == [True, 0.875, True, 0.25, False]
    assert load_stepwise([str(tmp_path / "rows.jsonl")])[0].first_error == 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "completions": ["a"], "labels": [1.5]}, "or a probability"),
        ({"input": "Q? a ки", "label": "Q? b +"}, "label must be input with"),
        ({"input": "Q? a ки", "label": "Q? a "}, r"no \+ or -"),
        (conversation("Q? a", "Right"), r"must be \+ or -"),
        (conversation("Q? a", "+", "b"), "followed by its label"),
        ({"question": "Q", "modified_process": ["a"], "error_steps": [0]}, "count from 1"),
        ({"question": "Q", "modified_process": ["a"], "error_steps": [2]}, "count from 1"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        load(tmp_path, row)
