"""Append-only files of per-step records, such as `metrics.jsonl`, that survive a kill at any moment."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from prime_megatron.errors import writing

METRICS_FILE = "metrics.jsonl"
WARNINGS_FILE = "warnings.jsonl"
CHANGES_FILE = "changes.jsonl"
OUTCOME_FILE = "outcome.txt"

Record = dict[str, Any]


def finite(value: Any) -> float | None:
    """The number, or None where strict JSON has none (NaN, infinity) or `value` is no number."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int) and abs(value) < 2**63 else None


def to_record(step: int, metrics: Mapping[str, float]) -> Record:
    """Make a step's line of metrics.jsonl. Counts stay integers; NumPy and torch scalars become floats."""
    return {"step": step} | {
        name: finite(value if type(value) is int else float(value)) for name, value in metrics.items() if name != "step"
    }


class Journal:
    """A file with one JSON object a line, each with an integer `step`. It is not kept open between calls."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten = b""

    def __iter__(self) -> Iterator[Record]:
        """The whole records. A missing file has none, and a torn or damaged line is not one."""
        return (record for record, _ in self._scan())

    def append(self, record: Record) -> None:
        """Add a record, which is on the disk when this returns. If that fails, the next call writes it too."""
        self._unwritten += json.dumps(record, allow_nan=False).encode() + b"\n"
        self.flush()

    def flush(self) -> None:
        """Write the records that earlier calls could not. A short write goes on where it ended."""
        if not self._unwritten:
            return
        with writing(self.path), self.path.open("ab", buffering=0) as file:
            while self._unwritten:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]
            os.fsync(file.fileno())

    def drop_after(self, step: int) -> None:
        """Cut the file at its first later record, or else at a torn last line. Needs no free space."""
        keep_bytes = 0
        with writing(self.path):
            for record, end in self._scan():
                if record["step"] > step:
                    break
                keep_bytes = end
            if self.path.is_file():
                os.truncate(self.path, keep_bytes)

    def _scan(self) -> Iterator[tuple[Record, int]]:
        """Each record, with the offset at which its line ends."""
        if not self.path.is_file():
            return
        end = 0
        with self.path.open("rb") as file:
            for line in file:
                end += len(line)
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if line.endswith(b"\n") and isinstance(record, dict) and type(record.get("step")) is int:
                    yield record, end
