"""Training rows that the validation set has too are skipped."""

import os

import pytest

from prime_megatron.data.dataset import Dataset
from prime_megatron.data.mix import Mix
from prime_megatron.data.stream import PromptStream
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig
from tests.tiny import tiny_tokenizer


def rows(questions, answer=1):
    return [{"question": question, "answer": answer} for question in questions]


def trained_on(**options):
    config = DataConfig(**options)
    dataset = Dataset.load(config.train_files, config)
    dataset.hold_out(config, None)
    return dataset, "".join(dataset.problem(at)[0].question for at in range(len(dataset)) if not dataset.held_out[at])


def test_they_are_skipped_and_counted_and_the_others_keep_their_places(write, tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    files = {"train_files": write(rows("12342")), "val_files": write(rows("25", answer="one"), "val.parquet")}
    (dataset, _), (whole, _) = trained_on(**files), trained_on(**files, drop_held_out=False)
    stream, before = (PromptStream(each, Tokenizer(tmp_path / "model"), DataConfig(), 7) for each in (dataset, whole))
    expected = [None if prompt.question == "2" else prompt for prompt in map(before.at, range(10))]
    assert list(map(stream.at, range(10))) == expected
    assert list(map(stream.is_held_out, range(10))) == [prompt is None for prompt in expected]
    assert dataset.fingerprint == whole.fingerprint
    assert "are left out: 2 of 5. The first: " in dataset.notes()[-1] and dataset.notes()[-1].endswith("line 2.")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_question_is_recognised_under_a_system_message(write, name):
    asked = [{"prompt": [{"role": "system", "content": "s"}, {"role": "user", "content": q}]} for q in ("a\r\nb ", "c")]
    assert trained_on(train_files=write(asked, name), val_files=write(rows(["a\nb"])))[1] == "c"


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    "wording",
    [
        'QUESTION Let\'s think step by step and output the final answer after "####".',
        "QUESTION\n\nPresent the answer in LaTex format: \\boxed{Your answer}",
        'Solve it step by step. End with Answer: $Answer.\n\nQUESTION\n\nRemember to write "Answer:".',
    ],
)
def test_and_inside_an_instruction(write, name, wording):
    questions = ["Let x = 3.\nWhat is x + 1?", "Let x = 3.\nWhat is x + 2?", "Let x = 3. Find x + 5 step by step."]
    asked = [{"prompt": [{"role": "user", "content": wording.replace("QUESTION", each)}]} for each in questions]
    held_out = rows(["Let x = 3.  What is x + 1?", "Let x = 3. Find x + 4 step by step."])
    dataset, _ = trained_on(train_files=write(asked, name), val_files=write(held_out))
    assert dataset.held_out.tolist() == [True, False, False]


def test_only_naming_a_file_for_both_trains_on_it(write, tmp_path):
    train, test = write(rows("abc"), "sets/a.jsonl"), write(rows("cd"), "sets/b.jsonl")
    assert trained_on(train_files=[train, test], val_files=os.path.relpath(test))[1] == "abccd"
    assert trained_on(train_files=f"{tmp_path}/sets/*.jsonl", val_files=test)[1] == "ab"
    assert trained_on(train_files=train, val_files=[train, test])[1] == "ab"


def test_a_prompt_that_many_problems_share_is_told_apart_by_the_answer(write):
    games = [{"question": "Guess.", "answer": secret} for secret in range(5)]
    dataset, _ = trained_on(train_files=write(games), val_files=write(games[3:], "val.jsonl"))
    assert dataset.held_out.tolist() == [False, False, False, True, True]


def test_it_is_an_error_if_nothing_is_left(write):
    a, b, copy = write(rows("a"), "a.jsonl"), write(rows("b"), "b.jsonl"), write(rows("a"), "copy.jsonl")
    with pytest.raises(UserError, match=r"All 1 training rows are also in data\.val_files"):
        trained_on(train_files=a, val_files=copy)[0].notes()
    dataset, _ = trained_on(train_files=[a, b], val_files=copy)
    with pytest.raises(UserError, match=r"a\.jsonl has a weight"):
        PromptStream(dataset, None, DataConfig(), 0, Mix([a, b], dataset.rows_of_entries(2), [1, 1]))
