import json

import pytest

from prime_megatron.data.dataset import Dataset
from prime_megatron.settings.data import DataConfig


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIME_MEGATRON_CACHE", str(tmp_path / ".cache"))
    return tmp_path / ".cache" / "data"


@pytest.fixture
def write(tmp_path):
    """Write bytes, text, or rows (as parquet or JSONL, by the name), and return the path."""

    def write(content, name="set.jsonl"):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list) and name.endswith(".parquet"):
            import pyarrow as pa
            import pyarrow.parquet as pq

            pq.write_table(pa.Table.from_pylist(content), file)
        else:
            content = "".join(json.dumps(row) + "\n" for row in content) if isinstance(content, list) else content
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(file)

    return write


@pytest.fixture
def load(write):
    return lambda content, name="set.jsonl", **options: Dataset.load([write(content, name)], DataConfig(**options))


@pytest.fixture
def pairs():
    """A dataset's questions and ground truths."""
    return lambda dataset: [(p.question, p.ground_truth) for p, _ in map(dataset.problem, range(len(dataset)))]
