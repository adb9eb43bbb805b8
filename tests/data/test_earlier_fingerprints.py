"""Rows that are now read in full still answer to the fingerprints in the checkpoints of version 0.2.0."""

from pathlib import Path

import pytest

from prime_megatron.data.demonstrations import Demonstrations
from prime_megatron.settings.data import DataConfig

CASES = Path(__file__).parent / "chat/conversations"
ALPACA = {"columns": {"question": "instruction", "response": "output"}}


@pytest.mark.parametrize(
    ("case", "options", "stored"),
    [
        ("alpaca", ALPACA, ["7269838bf403e83f", "7269838bf403e83f"]),
        ("ends-with-call", {}, ["630ca3a20ef6bf8a", "153f3072582a330c"]),
        ("python-calls", {}, ["37f0127aa961e989", "823ecaba61dc6bb1"]),
        ("reasoning-content", {}, ["3307d805a3eda77c", "5c66720b2d77a16a"]),
        ("system-column", {}, ["a0ea1aeee34f8ecc", "a0ea1aeee34f8ecc"]),
        ("think-in-content", {}, ["416a9d1d51247a20", "0090f52d11463086"]),
        ("weight-zero", {}, ["7f83b34a10ff7178", "849006f861cddca2"]),
    ],
)
def test_demonstrations(case, options, stored):
    """The first is of a run on each row's last message, and the second of one on all turns."""
    rows = Demonstrations([str(CASES / f"sft-{case}.jsonl")], DataConfig(**options))
    assert rows.earlier_fingerprints() == stored
    assert (rows.fingerprint in stored) == (case in ("ends-with-call", "think-in-content", "weight-zero"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_prompts(load, name):
    rows = [
        {"question": "Q", "system": text, "answer": answer} for text, answer in (("a", "1"), ("b", None), ("c", "2"))
    ]
    assert load(rows, name).earlier_fingerprints() == ["1a3ad158c5cb76c8"] != [load(rows, name).fingerprint]
    assert load(rows, name, drop_duplicates=True, drop_unanswered=True).earlier_fingerprints() == ["cc094b6f14bdeb4e"]
