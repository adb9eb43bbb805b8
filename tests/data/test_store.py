import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from prime_megatron.data import store
from prime_megatron.data.dataset import Dataset
from prime_megatron.data.sources import find_sources
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig

ROWS = [{"question": f"q{index}", "answer": str(index), "other": "x"} for index in range(10)]


@pytest.fixture(autouse=True)
def every_file_is_large(monkeypatch):
    monkeypatch.setattr(store, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("prime_megatron.data.rows.BLOCK_ROWS", 3)
    monkeypatch.setattr("prime_megatron.data.sources._READ_ROWS", 2)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_mapped_rows_equal_rows_in_memory(load, pairs, cache, monkeypatch, name):
    monkeypatch.setattr(store, "IN_MEMORY_BYTES", 1 << 20)
    in_memory = load(ROWS, name)
    assert not cache.exists()
    monkeypatch.setattr(store, "IN_MEMORY_BYTES", 0)
    mapped = load(ROWS, name)
    assert len(list(cache.glob("*.arrow"))) == 1
    assert pairs(mapped) == pairs(in_memory) == [(row["question"], row["answer"]) for row in ROWS]
    assert (mapped.notes(), mapped.fingerprint) == (in_memory.notes(), in_memory.fingerprint)


def test_ranks_that_start_together_check_a_file_once(write):
    (source,) = find_sources([write(ROWS)])
    together, finished = threading.Barrier(4), []

    def batches():
        together.wait(10)
        yield pa.record_batch({"row": [b'{"n": 1}']})
        yield pa.record_batch({"row": [b'{"n": 2}']})
        finished.append(True)

    with ThreadPoolExecutor(4) as ranks:
        tables = list(ranks.map(lambda _: store.stored_table(source, "", batches()), range(4)))
    tables.append(store.stored_table(source, "", iter([])))
    assert finished == [True]
    assert [table.row(1) for table in tables] == [{"n": 2}] * 5


def test_an_edit_that_keeps_size_and_date_is_seen(write, pairs, cache):
    file = write(ROWS)
    before, stat = Dataset.load([file], DataConfig()), os.stat(file)
    while os.stat(file).st_ctime_ns == stat.st_ctime_ns:  # the file system's clock moves in ticks
        write(ROWS[::-1])
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert pairs(Dataset.load([file], DataConfig())) == pairs(before)[::-1]


def test_earlier_versions_stay_for_the_runs_that_map_them_and_go_when_long_unused(load, cache):
    load(ROWS)
    (first,) = cache.glob("*.arrow")
    load(ROWS[1:])
    assert first.exists()
    os.utime(first, (0, 0))
    load(ROWS[2:])
    assert not first.exists() and len(list(cache.glob("*.arrow"))) == 2


def test_nodes_whose_locks_do_not_reach_each_other_take_no_file_from_each_other(write, cache, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    (source,) = find_sources([write(ROWS)])
    rows, inodes = [pa.record_batch({"row": [b'{"n": %d}' % n]}) for n in range(2)], set()

    def interrupted_by_another_node():
        yield rows[0]
        assert store.stored_table(source, "", iter(rows)).row(1) == {"n": 1}
        inodes.update(file.stat().st_ino for file in cache.glob("*-*"))
        yield rows[1]

    assert store.stored_table(source, "", interrupted_by_another_node()).row(1) == {"n": 1}
    assert len(inodes) == 2 and inodes == {file.stat().st_ino for file in cache.glob("*.arrow")}


def test_other_columns_get_another_entry(write):
    file = write(ROWS)
    assert Dataset.load([file], DataConfig()).distinct_prompts == 10
    assert Dataset.load([file], DataConfig(columns={"question": "other"})).distinct_prompts == 1


@pytest.mark.parametrize("kept_bytes", [0, 200])
def test_a_damaged_entry_is_written_again(write, cache, kept_bytes):
    file = write(ROWS)
    fingerprint = Dataset.load([file], DataConfig()).fingerprint
    os.truncate(next(cache.glob("*.arrow")), kept_bytes)
    assert Dataset.load([file], DataConfig()).fingerprint == fingerprint


def test_a_bad_row_leaves_no_entry(load, cache):
    with pytest.raises(UserError, match="line 11"):
        load([*ROWS, {}])
    assert [file.suffix for file in cache.iterdir()] == [".lock"]


def test_a_cache_that_cannot_be_written_names_the_remedy(load, write, monkeypatch):
    monkeypatch.setenv("PRIME_MEGATRON_CACHE", write("a file", "taken"))
    with pytest.raises(UserError, match="Set PRIME_MEGATRON_CACHE"):
        load(ROWS)
