import gzip
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prime_megatron.data.dataset import Dataset
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig


def row(question):
    return [{"question": question, "answer": "1"}]


def questions(*names):
    dataset = Dataset.load(names, DataConfig())
    return [dataset.problem(index)[0].question for index in range(len(dataset))]


def test_one_name_is_a_list_of_one():
    assert DataConfig(train_files="a.jsonl", val_files=["b", "c"]).train_files == ["a.jsonl"]


def test_files_globs_and_folders(write, tmp_path):
    write(row("b"), "set/b[1].parquet")
    write(row("a"), "set/a.jsonl")
    write(gzip.compress(b"question\nc\n"), "set/more/c.csv.gz")
    for other in ("README.md", "dataset_info.json", ".ipynb_checkpoints/a.jsonl"):
        write("not data", f"set/{other}")
    assert questions(f"{tmp_path}/set") == ["a", "b", "c"]
    assert questions(f"{tmp_path}/set/**/*.gz", f"{tmp_path}/set/*.jsonl") == ["c", "a"]
    assert questions(f"{tmp_path}/set/b[1].parquet") == ["b"]


def test_gzipped_parquet(write):
    assert questions(write(gzip.compress(Path(write(row("a"), "a.parquet")).read_bytes()), "a.parquet.gz")) == ["a"]


def test_categories_that_differ_between_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr("prime_megatron.data.store.IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("prime_megatron.data.rows.BLOCK_ROWS", 1)
    parts = [pa.table({"question": pa.array([text]).dictionary_encode()}) for text in "ab"]
    with pq.ParquetWriter(tmp_path / "a.parquet", parts[0].schema) as writer:
        for part in parts:
            writer.write_table(part)
    assert questions(str(tmp_path / "a.parquet")) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("aime24.jsonl", "aime24"),
        ("gsm8k/test.jsonl", "gsm8k_test"),
        ("taco/data/train-00001-of-00009.parquet", "taco_train"),
    ],
)
def test_a_source_is_named_after_its_file(load, name, source):
    assert load(row("a"), name).rows_by_source == {source: 1}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "No data files are named"),
        ([""], "No file matches"),
        (["data/absent.jsonl"], "No file matches 'data/absent.jsonl'"),
        (["empty/absent"], "No file matches"),
        (["*.parquet"], "No file matches"),
        (["empty"], "holds no data files"),
        (["builtin:algebra"], "The built-in tasks are builtin:arithmetic"),
        (["hf:"], "not of the form"),
    ],
)
def test_names_that_give_no_data(tmp_path, monkeypatch, names, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        questions(*names)


@pytest.fixture
def offline_datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_a_hugging_face_dataset_with_a_split_column(offline_datasets, write):
    write([{"question": split, "split": split} for split in ("train", "test")], "owner/sums/rows.parquet")
    with pytest.raises(UserError, match="hf:owner/sums@train@test or"):
        questions("hf:owner/sums")
    assert questions("hf:owner/sums@train@test") == ["test"]


def test_a_hugging_face_dataset_by_subset_and_split(offline_datasets, write, monkeypatch):
    """`datasets` reads a folder with a dataset card as it reads a repository."""
    monkeypatch.setattr("prime_megatron.data.store.IN_MEMORY_BYTES", 0)
    card = (
        "---\nconfigs:\n"
        "- {config_name: main, data_files: [{split: train, path: a.parquet}, {split: test, path: b.parquet}]}\n"
        "- {config_name: hard, data_files: c.parquet}\n---\n"
    )
    write(card, "owner/sums/README.md")
    for name in "abc":
        write(row(name) + row(name * 2), f"owner/sums/{name}.parquet")
    assert questions("hf:owner/sums:main@test", "hf:owner/sums:hard") == ["b", "bb", "c", "cc"]
    assert questions("hf:owner/sums:main@test[1:]") == ["bb"]
    with pytest.raises(UserError, match="has the splits train, test"):
        questions("hf:owner/sums:main")
    with pytest.raises(UserError, match="Unknown split"):
        questions("hf:owner/sums:main@dev")


def test_a_bare_name_is_tried_as_a_dataset(offline_datasets):
    with pytest.raises(
        UserError, match="owner/absent is not a file, and as a Hugging Face dataset it cannot be loaded"
    ):
        questions("owner/absent")


def test_a_dataset_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"pip install -e '\.\[datasets\]'"):
        questions("hf:owner/sums")
