import pytest

from prime_megatron.data.stepwise import LabelledSolution, load_stepwise
from prime_megatron.errors import UserError

TRL = {"prompt": "Q", "completions": ["a", "b"], "labels": [True, False]}


def step(chosen, *rated, human=None):
    completions = [{"text": text, "rating": rating} for text, rating in rated]
    return {"completions": completions, "chosen_completion": chosen, "human_completion": human and {"text": human}}


def raw(*steps):
    return {"labeler": "x", "question": {"problem": "Q"}, "label": {"steps": list(steps)}}


def paths(file):
    return [("".join(s.steps), "".join("-+"[label] for label in s.labels)) for s in load_stepwise([file])]


def test_trls_layout_in_every_format(write):
    table = 'Prompt;Completions;Labels\nQ;"[""a"", ""b""]";[1, 0]\n'
    solutions = load_stepwise([write([TRL], "a.jsonl"), write([TRL], "a.parquet"), write(table, "a.csv")])
    expected = LabelledSolution("Q", ["a", "b"], [True, False])
    assert (list(solutions), solutions[-1], solutions[1:]) == ([expected] * 3, expected, [expected] * 2)


def test_raw_prm800k_gives_every_rated_path(write):
    rows = [
        raw(step(0, ("a", 1)), step(None, ("x", -1), ("y", None), human="h"), step(1, ("z", 1), ("c", 0))),
        raw(),
        raw(step(0, ("a", 1)), step(None, ("x", -1), ("y", 1))),
        raw(step(0, ("a", 1)), step(0, ("u", None)), step(0, ("v", 1))),
    ]
    assert paths(write(rows)) == [("ax", "+-"), ("ahz", "+++"), ("ahc", "++-"), ("ax", "+-"), ("ay", "++"), ("a", "+")]


def test_flattened_prm800k_takes_earlier_labels_from_other_rows(write):
    rows = [
        {
            "instruction": "Q",
            "responses": list(before),
            "next_response": text,
            "rating": rating,
            "is_human_response": human,
        }
        for before, text, rating, human in [
            ("", "a", 0, False),
            ("a", "h", None, True),
            ("ah", "b", 1, False),
            ("a", "u", None, False),
        ]
    ]
    assert paths(write(rows, "a.parquet")) == [("a", "-"), ("ah", "-+"), ("ahb", "-++")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (TRL | {"labels": [True]}, "2 steps and 1 labels"),
        (TRL | {"completions": [], "labels": []}, "0 steps"),
        (TRL | {"labels": [1, -1]}, "a label must be true or false"),
        (TRL | {"completions": "ab"}, "completions must be a list"),
        (TRL | {"completions": ["a", None]}, "every step must be text"),
        (TRL | {"prompt": ""}, "the question is empty"),
        (raw(step(3, ("a", 1))), "chosen_completion is 3"),
        (raw(step(0, ("a", 2))), "a rating must be"),
        ({"question": "Q", "answer": 1}, "no step labels among the columns question, answer"),
    ],
)
def test_a_bad_row_is_named(write, row, message):
    with pytest.raises(UserError, match=f"set.jsonl, line 2: {message}"):
        load_stepwise([write([TRL, row])])


def test_a_file_without_rated_steps(write):
    with pytest.raises(UserError, match="has no labelled steps"):
        load_stepwise([write([raw()])])
