import re

import pytest

from prime_megatron.data.dataset import Dataset
from prime_megatron.data.stepwise import load_stepwise
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig
from tests.data.test_sources import questions, row

FOLDERS = [
    (["train.jsonl"], ["test.jsonl"]),
    (["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"], ["data/test-00000-of-00001.parquet"]),
    (["main/train.jsonl", "socratic/train.jsonl"], ["main/test.jsonl", "socratic/test.jsonl"]),
    (["train/algebra/1.jsonl", "train/2.jsonl"], ["test/algebra/1.jsonl"]),
    (["split=train/part.parquet"], ["split=test/part.parquet"]),
    (["gsm8k_train.jsonl"], ["gsm8k_test.jsonl"]),
    (["MathTrain2.jsonl"], ["MathEval.jsonl"]),
    (["problems.jsonl"], ["test.jsonl"]),
    (["math[1].jsonl"], ["math[1]-heldout.jsonl"]),
]


@pytest.mark.parametrize(("train", "test"), FOLDERS)
def test_a_folder_of_several_splits_is_refused_with_globs_that_part_them(write, tmp_path, monkeypatch, train, test):
    monkeypatch.chdir(tmp_path)
    for name in train + test:
        write(row(name), f"latest_test/{name}")
    for name in ("latest_test", f"{tmp_path}/latest_test/", "latest_test/**/*.*"):
        with pytest.raises(UserError, match="several splits") as refusal:
            questions(name)
        globs = dict(re.findall(r"\n  (\w+): (.*)", str(refusal.value)))
        assert sorted(questions(*globs["train"].split())) == questions(f"{name}@train") == sorted(train)
        assert questions(*globs["test"].split()) == questions(f"{name}@test") == test
        assert questions(f"{name}@all") == questions(f"{name}@train+test") == sorted(train + test)
    with pytest.raises(UserError, match="no split 'validation', only test, train"):
        questions("latest_test@dev")


@pytest.mark.parametrize(
    "names",
    [
        ["aime24.jsonl", "gsm8k_test.jsonl", "math/test.jsonl"],
        ["contest.jsonl", "interval.jsonl", "train.jsonl"],
        ["a@b.jsonl", "c.jsonl"],
    ],
)
def test_a_folder_of_one_split_is_read_whole(write, tmp_path, names):
    files = [write(row(name), f"set/{name}") for name in names]
    assert questions(f"{tmp_path}/set") == questions(*files) == names


@pytest.mark.parametrize("name", ["all.jsonl", "all.parquet", "all.csv"])
def test_a_split_column(write, name, monkeypatch):
    monkeypatch.setattr("prime_megatron.data.store.IN_MEMORY_BYTES", 0)  # each choice has its own cached copy
    rows = [{"question": text, "Split": split} for text, split in zip("abc", ["train", "Val", "train"], strict=True)]
    file = write("question,Split\na,train\nb,Val\nc,train\n" if name == "all.csv" else rows, name)
    assert [questions(f"{file}@{split}") for split in ("all", "train", "dev")] == [[*"abc"], ["a", "c"], ["b"]]
    assert Dataset.load([f"{file}@train"], DataConfig()).place(1).endswith("4" if name == "all.csv" else "3")
    with pytest.raises(UserError, match=f"{name}@train or .*{name}@validation"):
        questions(file)
    with pytest.raises(UserError, match="no split 'test', only train, validation"):
        questions(f"{file}@test")


def test_what_is_no_split_column(write):
    rows = [{"question": "a", "split": "easy", "extra_info": {"split": "test"}}, {"question": "b", "split": "train"}]
    assert questions(write(rows)) == ["a", "b"] and questions(write(rows) + "@easy") == ["a"]
    with pytest.raises(UserError, match="no `split` column"):
        questions(write(row("a")) + "@train")
    with pytest.raises(UserError, match="line 2: not valid JSON"):
        questions(write('{"question": "a", "split": "train"}\n{"split": "train", "quest\n') + "@train")


def test_step_labels_are_kept_apart_too(write, tmp_path):
    for split in ("train", "test"):
        write([{"prompt": split, "completions": ["a"], "labels": [True]}], f"steps/{split}.jsonl")
    with pytest.raises(UserError, match="several splits"):
        load_stepwise([f"{tmp_path}/steps"])
