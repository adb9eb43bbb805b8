"""From the names in a config (files, globs, folders, datasets, built-in tasks) to things that yield rows."""

import functools
import glob
import gzip
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_json

from prime_megatron.data import builtin
from prime_megatron.data.rows import BLOCK_BYTES, Block, json_blocks, table_blocks
from prime_megatron.data.splits import files_of_split, rows_of_split
from prime_megatron.data.text_files import read_text
from prime_megatron.errors import NotFetched, UserError

_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_HUB_NAME = re.compile(r"(?P<path>[^:@]+)(:(?P<subset>[^@]+))?(@(?P<split>[^@]+))?(@(?P<rows>.+))?")
_READ_ROWS = 256

# People's programs: most of a code dataset's bytes, and of no use to training.
UNREAD_COLUMNS = ("solutions", "incorrect_solutions")


@dataclass(frozen=True)
class Source:
    name: str  # as messages show it
    label: str  # the data_source of rows that name none
    files: tuple[Path, ...]  # what the rows come from; none if they are generated
    read: Callable[[Collection[str]], Iterator[Block]]  # takes the column names that mark a table's header
    entry: int = 0  # which of the given names it came from
    split: str = ""  # what the rows' `split` column has to say

    def place(self, number: int, is_table: bool) -> str:
        return f"{self.name}, {'row' if is_table or not self.files else 'line'} {number}"


def find_sources(names: Sequence[str]) -> list[Source]:
    if not names:
        raise UserError("No data files are named.")
    return [replace(source, entry=entry) for entry, name in enumerate(names) for source in _sources(str(name))]


def _sources(name: str) -> list[Source]:
    if name.startswith("builtin:"):
        task = name.removeprefix("builtin:")
        rows = builtin.rows(task)
        return [Source(name, task.split("/")[0], (), lambda _: json_blocks(enumerate(map(to_json, rows), 1)))]
    if name.startswith("hf:"):
        return [_hub_source(name)]
    given, split, matches = name, "", _matches(name)
    if not matches and "@" in name:
        name, _, split = name.rpartition("@")
        matches = _matches(name)
    if not matches:
        is_local = _suffix(Path(name)) or os.path.exists(given.partition("/")[0])
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+([:@].+)?", given) and not is_local:
            return [_hub_source(given)]
        raise UserError(f"No file matches {given!r} (from {Path.cwd()}).")
    found = dict.fromkeys(file for match in matches for file in (_data_files(match) if match.is_dir() else [match]))
    if not found:
        raise UserError(f"{name} holds no data files ({', '.join(_SUFFIXES)}, or those with .gz).")
    files, split = files_of_split(name, list(found), split)
    sources = (Source(str(file), _label(file), (file,), functools.partial(_read_file, file)) for file in files)
    return [_of_split(source, source.name, split) for source in sources]


def _matches(name: str) -> list[Path]:
    if not name:
        return []
    path = Path(os.path.expanduser(name))
    return [path] if os.path.exists(path) else sorted(map(Path, glob.glob(str(path), recursive=True)))


def _of_split(source: Source, name: str, split: str) -> Source:
    """Narrow the source to the rows of `split`. `name` is what a user would put `@SPLIT` behind."""
    return replace(source, split=split, read=lambda columns: rows_of_split(name, source.read(columns), split))


def _suffix(file: Path) -> str:
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _SUFFIXES else ""


def _data_files(folder: Path) -> list[Path]:
    found = map(Path, sorted(glob.glob("**", root_dir=folder, recursive=True)))  # leaves hidden ones out
    return [
        folder / file for file in found if _suffix(file) and file.name not in _NOT_DATA and (folder / file).is_file()
    ]


def _label(file: Path) -> str:
    """Return the file's name without suffixes and shard number, behind its folder's if it only names a split."""
    stem = re.sub(r"-\d+-of-\d+.*", "", Path(file.name.removesuffix(".gz")).stem)
    if stem.lower() in ("train", "test", "val", "validation", "dev"):
        folders = [part for part in file.absolute().parent.parts[1:] if part not in ("data", "..")]
        return "_".join([*folders[-1:], stem])
    return stem


def _read_file(path: Path, known_columns: Collection[str]) -> Iterator[Block]:
    """Yield a file's rows. Its content decides the format where it can, since downloads are often misnamed."""
    try:
        if not path.is_file():
            raise UserError(f"{path} is not a regular file. Save the rows to one first: every rank reads them.")
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if zipped := file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
            start = file.peek(64)
            if start.startswith(b"version https://git-lfs"):
                raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            if not start.startswith(b"PAR1") and _suffix(path) != ".parquet":
                yield from json_blocks(read_text(file, str(path), _suffix(path), known_columns))
                return
            if zipped:  # parquet is read by seeking
                unzipped = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, unzipped)
                file = unzipped
            yield from table_blocks(_parquet_batches(file))
    except UnicodeDecodeError as error:
        before = error.object[max(0, error.start - 40) : error.start].decode(errors="ignore")
        raise UserError(
            f"{path} is not UTF-8 text: it has the byte {error.object[error.start]:#x} after {before!r}. "
            "Save it as UTF-8, or as parquet."
        ) from error
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"{path} cannot be read: {error}") from error


def _parquet_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    # With a buffer, pages are read as they are needed. Without one, a whole row group is: gigabytes.
    parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    columns = [name for name in parquet.schema_arrow.names if name not in UNREAD_COLUMNS]
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        rows = min(_READ_ROWS, 1 + BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1))
        for batch in parquet.iter_batches(rows, [index], columns, use_threads=False):
            yield _without_dictionaries(batch)


def _without_dictionaries(batch: pa.RecordBatch) -> pa.RecordBatch:
    """pandas' categories become plain values: an Arrow file allows a column only one dictionary."""
    for index, field in enumerate(batch.schema):
        if pa.types.is_dictionary(field.type):
            batch = batch.set_column(index, field.name, batch.column(index).dictionary_decode())
    return batch


def _hub_source(name: str) -> Source:
    parts = _HUB_NAME.fullmatch(name.removeprefix("hf:"))
    if parts is None:
        raise UserError(f"{name!r} is not of the form hf:OWNER/NAME[:SUBSET][@SPLIT].")
    problem = f"{name} is not a file, and as a Hugging Face dataset"
    try:
        import datasets
    except ImportError as error:
        raise UserError(f"{problem} it needs an extra: `pip install -e '.[datasets]'` in a clone") from error
    from huggingface_hub import is_offline_mode

    # `datasets` reads the hub's switch only when it is imported. Offline, it would log two warnings on every rank.
    own_switch = os.environ.get("HF_DATASETS_OFFLINE", "").upper() in datasets.config.ENV_VARS_TRUE_VALUES
    datasets.config.HF_HUB_OFFLINE = is_offline_mode() or own_switch
    if datasets.config.HF_HUB_OFFLINE:
        datasets.logging.set_verbosity_error()
    try:
        loaded = datasets.load_dataset(parts["path"], parts["subset"], split=parts["split"])
    except ConnectionError as error:
        raise NotFetched(f"{problem} it cannot be loaded: {error}", parts["path"], "dataset") from error
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"{problem} it cannot be loaded: {error}") from error
    with_split = name.removesuffix(f"@{parts['rows']}")
    if isinstance(loaded, dict):
        # Taking `train` unasked would put training rows into val_files.
        if len(loaded) > 1:
            raise UserError(f"{name} has the splits {', '.join(loaded)}. Name one: {name}@{next(iter(loaded))}")
        ((split, loaded),) = loaded.items()
        with_split = f"{name}@{split}"
    table = loaded.data.table
    table = table.select([column for column in table.column_names if column not in UNREAD_COLUMNS])
    files = tuple(Path(entry["filename"]) for entry in loaded.cache_files)
    source = Source(name, parts["path"], files, lambda _: table_blocks(table.to_batches(_READ_ROWS)))
    return _of_split(source, with_split, parts["rows"] or "")
