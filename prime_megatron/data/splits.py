"""Keeping a dataset's train, validation and test splits apart, whether file names or a column tell them."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from prime_megatron.data.rows import Block, as_row, column_name
from prime_megatron.data.values import BadRow
from prime_megatron.errors import UserError

ALL = "all"
_SPLITS = (
    dict.fromkeys(("train", "training", "trainset"), "train")
    | dict.fromkeys(("validation", "valid", "val", "dev", "devset"), "validation")
    | dict.fromkeys(("test", "testing", "testset", "eval", "evaluation", "heldout", "holdout"), "test")
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SHOWN_GLOBS = 4
_BROKEN = "+"  # the split of a row that is not valid JSON, which is handed on so that its fault is reported


def files_of_split(name: str, files: Sequence[Path], wanted: str) -> tuple[Sequence[Path], str]:
    """Choose the files that `NAME@wanted` means, and return them with the split that their rows must still have.

    Raises `UserError` if the files' names tell of several splits and none is wanted.
    """
    globs = _globs(files) if len(files) > 1 else {}
    splits = {split for split, _ in globs.values()}
    if not wanted and len(splits) > 1:
        lines = []
        for split in sorted(splits):
            patterns = list(dict.fromkeys(pattern for each, pattern in globs.values() if each == split))
            lines.append(f"  {split}: {' '.join(patterns[:_SHOWN_GLOBS])}{' ...' if patterns[_SHOWN_GLOBS:] else ''}")
        raise UserError(
            f"{name} holds several splits, and held-out rows must not be trained on. Name the files of one, or write "
            f"{name}@SPLIT, or {name}@{ALL} for every file:\n" + "\n".join(lines)
        )
    if wanted in ("", ALL) or not splits:
        return files, wanted
    if missing := _named(wanted) - splits:
        raise UserError(f"{name} has no split {min(missing)!r}, only {', '.join(sorted(splits))}.")
    return [file for file, (split, _) in globs.items() if split in _named(wanted)], ALL


def rows_of_split(name: str, blocks: Iterator[Block], wanted: str) -> Iterator[Block]:
    """Yield the rows whose `split` column says `wanted`. With none wanted, refuse a column that mixes splits."""
    if wanted == ALL:
        yield from blocks
        return
    seen: set[str] = set()
    for block in blocks:
        splits = _split_column(block)
        seen.update(splits)
        if wanted:
            chosen = _named(wanted) | {_BROKEN}
            keep = [split in chosen for split in splits]
            if any(keep):
                yield Block(list(compress(block.numbers, keep)), block.rows.filter(pa.array(keep)))
        elif len(mixed := sorted(seen.intersection(_SPLITS.values()))) > 1:
            raise UserError(
                f"{name} holds several splits in its `split` column, and held-out rows must not be trained on. Write "
                f"{' or '.join(f'{name}@{split}' for split in mixed)} for one, or {name}@{ALL} for every row."
            )
        else:
            yield block
    if wanted and (missing := _named(wanted) - seen):
        found = (
            f"only {', '.join(sorted(seen - {'', _BROKEN})[:10])}" if any(seen) else "since it has no `split` column"
        )
        raise UserError(f"{name} has no split {min(missing)!r}, {found}.")


def _canonical(split: object) -> str:
    name = "" if split is None else str(split).strip().lower()
    return _SPLITS.get(name, name)


def _named(wanted: str) -> set[str]:
    return set(map(_canonical, wanted.split("+")))


def _split_column(block: Block) -> list[str]:
    """Each row's split, which is empty for a row that names none."""
    splits = [""] * len(block.rows)
    if block.is_table:
        names = [field.name for field in block.rows.type if column_name(field.name) == "split"]
        return list(map(_canonical, pc.struct_field(block.rows, names[:1]).to_pylist())) if names else splits
    # Only rows that may have the column are parsed.
    for index in pc.indices_nonzero(pc.match_substring_regex(block.rows, '(?i)"split"')).to_pylist():
        try:
            row = as_row(block.rows[index].as_py())
        except BadRow:
            splits[index] = _BROKEN
        else:
            splits[index] = _canonical(next((row[key] for key in row if key.lower() == "split"), None))
    return splits


def _globs(files: Sequence[Path]) -> dict[Path, tuple[str, str]]:
    """Map each file whose path names a split to that split, and to a glob for the file and its fellow shards."""
    root = os.path.commonpath([file.parent for file in files])
    found, held_out_of = {}, set()
    for file in files:
        path = str(file)
        words = [word for word in _WORD.finditer(path, len(root)) if word[0].lower() in _SPLITS]
        if not words:
            continue
        word = words[-1]
        split, (rest, below, _) = _SPLITS[word[0].lower()], path[word.end() :].partition(os.sep)
        start = glob.escape(path[: word.end()])
        found[file] = split, start + (glob.escape(rest) + below if below else f"*{file.suffix}")
        if split != "train":
            held_out_of.add((file.parent, file.name.partition(word[0])[0].rstrip("-_. ")))
    # Beside test.jsonl any file, and beside math_test.jsonl math.jsonl, is what that one is held out of.
    for file in files:
        if file not in found and {(file.parent, ""), (file.parent, file.name.partition(".")[0])} & held_out_of:
            found[file] = "train", glob.escape(str(file))
    return {file: found[file] for file in files if file in found}
