"""Checked rows as an Arrow table: in memory when small, and otherwise in a file that all ranks map.

Not the `datasets` cache, which is an optional install and needs one schema for rows that come in many shapes.
"""

import contextlib
import functools
import hashlib
import itertools
import mmap
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from prime_megatron.data.rows import Row, as_row, unpack
from prime_megatron.data.sources import Source
from prime_megatron.errors import UserError
from prime_megatron.support.files import lock, replacing
from prime_megatron.support.resources import cache_root

IN_MEMORY_BYTES = 16 << 20
# On a network file system, removing or replacing a file takes it from the other nodes that are writing or mapping it,
# and locks may hold within a node only. So every file has a name of its own, and goes only after this long unused.
UNUSED_SECONDS = 7 * 24 * 3600


class StoredTable:
    """A source's rows, in batches. Mapped pages are let go after each read, or they would add up to the file."""

    def __init__(self, batches: Iterable[pa.RecordBatch], mapping: mmap.mmap | None = None) -> None:
        self._mapping = mapping
        self._batches = list(self._releasing(batches))
        self._starts = np.cumsum([0, *map(len, self._batches)])
        self.is_table = pa.types.is_struct(self._batches[0].schema.field("row").type)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def chunks(self, column: str) -> Iterator[pa.Array]:
        return self._releasing(batch[column] for batch in self._batches)

    def numbers(self, column: str) -> np.ndarray:
        """Return a column's values, without its nulls."""
        return np.concatenate([np.array(chunk.drop_null()) for chunk in self.chunks(column)])

    def cell(self, column: str, index: int) -> Any:
        part, offset = locate(self._starts, index)
        (value,) = unpack(self._batches[part][column].slice(offset, 1))
        self._release()
        return value

    def row(self, index: int) -> Row:
        return as_row(self.cell("row", index))

    def _releasing(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            yield item
            self._release()

    def _release(self) -> None:
        if self._mapping is not None:
            self._mapping.madvise(mmap.MADV_DONTNEED)


def locate(starts: np.ndarray, index: int) -> tuple[int, int]:
    """Return which of several consecutive parts holds `index`, and where in it."""
    part = int(np.searchsorted(starts, index, side="right")) - 1
    return part, int(index - starts[part])


def stored_table(source: Source, options: str, batches: Iterator[pa.RecordBatch]) -> StoredTable:
    """Store `batches`, or map their cached copy without reading them. `options` is all else that they depend on."""
    files = [os.path.abspath(file) for file in source.files]
    entry = _digest(repr((files, source.name.partition("@")[2], source.split, options)))
    folder, version = cache_root() / "data", f"{entry}-{_state(source)}"
    if source.files and (table := _cached(folder, version)) is not None:
        return table
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size > IN_MEMORY_BYTES and source.files:
            break
    else:
        if not held:
            raise UserError(f"{source.name} has no rows.")
        return StoredTable(held)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{entry}.lock").open("ab") as turn:
            lock(turn, wait=True)  # waiting for another writer saves work; without locks, each writes its own file
            if (table := _cached(folder, version)) is not None:
                return table
            _remove_unused(folder, entry)
            file = folder / f"{version}-{uuid.uuid4().hex}.arrow"
            return _write(file, held[0].schema, itertools.chain(held, batches))
    except OSError as error:
        raise UserError(
            f"The checked copy of {source.name} cannot be written to {folder}: {error}. "
            "Set PRIME_MEGATRON_CACHE to a folder with room for it."
        ) from error


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:20]


def _state(source: Source) -> str:
    """Return a digest that changes with the source's files, even if their times are put back, and with the readers."""
    stats = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in map(os.stat, source.files)]
    return _digest(repr((stats, _code_digest())))


@functools.cache
def _code_digest() -> str:
    return _digest("".join(file.read_text("utf-8") for file in sorted(Path(__file__).parent.rglob("*.py"))))


def _map(file: Path) -> StoredTable:
    with file.open("rb") as opened:
        mapping = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    reader = pa.ipc.open_file(pa.py_buffer(mapping))
    return StoredTable(map(reader.get_batch, range(reader.num_record_batches)), mapping)


def _cached(folder: Path, version: str) -> StoredTable | None:
    """Map the cached copy of this version, or return None if there is no whole one."""
    for file in sorted(folder.glob(f"{version}-*.arrow")):
        with contextlib.suppress(OSError, ValueError):
            table = _map(file)
            with contextlib.suppress(OSError):  # a read-only cache serves too
                os.utime(file)
            return table
    return None


def _remove_unused(folder: Path, entry: str) -> None:
    """Remove earlier versions of the source, and what a killed writer left, once they are long unused."""
    for old in folder.glob(f"*{entry}-*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > UNUSED_SECONDS:
                old.unlink()


def _write(file: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> StoredTable:
    with replacing(file) as partial, pa.OSFile(str(partial), "wb") as sink, pa.ipc.new_file(sink, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return _map(file)
