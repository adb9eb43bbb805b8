import math
from pathlib import Path

import numpy as np
import pytest

from prime_megatron.errors import RunError
from prime_megatron.runs.metrics import Journal, to_record
from tests.runs.folders import read_jsonl


def test_records_are_strict_json(tmp_path):
    metrics = {"nan": math.nan, "inf": -math.inf, "count": 3, "numpy": np.float32(0.5), "step": 9, "a\n\ud800": 1.0}
    Journal(tmp_path / "m").append(to_record(1, metrics))
    [record] = read_jsonl(tmp_path / "m")
    assert record == {"step": 1, "nan": None, "inf": None, "count": 3, "numpy": 0.5, "a\n\ud800": 1.0}
    assert type(record["count"]) is int


def test_each_step_appears_once_wherever_the_file_was_torn(tmp_path):
    journal = Journal(tmp_path / "m")
    for step in range(4):
        journal.append({"step": step})
    whole = journal.path.read_bytes()
    for size in range(len(whole) + 1):
        journal.path.write_bytes(whole[:size])
        resume_step = min(2, whole[:size].count(b"\n") - 1)
        journal.drop_after(resume_step)
        for step in range(resume_step + 1, 4):
            journal.append({"step": step})
        assert journal.path.read_bytes() == whole


def test_a_damaged_line_costs_only_itself(tmp_path):
    path = tmp_path / "m"
    path.write_bytes(b'{"step": 1}\n\0\0\xff\n[1]\n{"step": "2"}\n{"step": 3}\n{"step": 4}\n')
    Journal(path).drop_after(3)
    assert list(Journal(path)) == [{"step": 1}, {"step": 3}]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_an_error_that_names_the_file(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.symlink_to("/dev/full")
    with pytest.raises(RunError, match=r"metrics\.jsonl: No space left"):
        Journal(path).append({"step": 1})
