"""The rows of several files, checked and counted. A row becomes Python objects only when it is asked for."""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prime_megatron.data import earlier_fingerprints
from prime_megatron.data.checking import checked_batches, left_out_notes
from prime_megatron.data.held_out import held_out_names, held_out_note, is_among
from prime_megatron.data.layouts import Problem, layout_finder
from prime_megatron.data.sources import Source, find_sources
from prime_megatron.data.store import StoredTable, locate, stored_table
from prime_megatron.errors import UserError
from prime_megatron.settings.data import DataConfig
from prime_megatron.support.text import printable

_LISTED = 12


class Dataset:
    @classmethod
    def load(cls, files: Sequence[str], config: DataConfig) -> "Dataset":
        options = f"prompts {config.columns!r} {config.drop_bad_rows}"
        sources = find_sources(files)
        tables = [stored_table(source, options, checked_batches(source, config)) for source in sources]
        return cls(sources, tables, config)

    def __init__(self, sources: list[Source], tables: list[StoredTable], config: DataConfig) -> None:
        self._sources, self._tables, self._config = sources, tables, config
        self._find_layout = layout_finder(config.columns)
        self._starts = np.cumsum([0, *map(len, tables)])

        keys, sums = self._fact("prompt_key"), self._fact("answer_sum")
        self._bad = np.flatnonzero(np.concatenate([c.is_valid() for table in tables for c in table.chunks("fault")]))
        kept = np.delete(np.arange(len(keys)), self._bad)
        self.dropped = {"bad": len(self._bad), "unanswered": 0, "duplicate": 0}
        if config.drop_unanswered:
            self.dropped["unanswered"] = int((sums[kept] == 0).sum())
            kept = kept[sums[kept] != 0]
        _, firsts, groups = np.unique(keys[kept], return_index=True, return_inverse=True)
        given, first_given = sums[kept], sums[kept[firsts]][groups]
        self.conflicting_prompts = len(np.unique(groups[(given != first_given) & (given != 0) & (first_given != 0)]))
        if config.drop_duplicates:
            self.dropped["duplicate"] = len(kept) - len(firsts)
            kept = kept[np.sort(firsts)]
        self._kept = kept  # positions among all the files' rows
        if not len(kept):
            raise UserError(f"No rows are left of {sources[0].name}. {' '.join(self._dropped_notes())}")

        self._unanswered = kept[sums[kept] == 0]
        self.missing_answers = len(self._unanswered)
        self.distinct_prompts = len(firsts)
        self.code_rows = int(self._fact("is_code")[kept].sum())
        self.has_code = self.code_rows > 0
        self.fingerprint = hashlib.sha256(keys[kept].tobytes() + sums[kept].tobytes()).hexdigest()[:16]
        self.held_out = np.zeros(len(kept), dtype=bool)
        """For each row, whether training skips it. It keeps its place, so `val_files` do not change the order."""

    def __len__(self) -> int:
        return len(self._kept)

    def problem(self, index: int) -> tuple[Problem, dict[str, Any]]:
        """Return a row as it is understood, and its `extra_info`."""
        part, offset = locate(self._starts, self._kept[index])
        row = self._tables[part].row(offset)
        layout = self._find_layout(tuple(row))
        problem = layout.read(row)
        data_source = problem.data_source or self._sources[part].label
        return problem._replace(data_source=data_source), layout.read_extra_info(row)

    def rows_of_entries(self, count: int) -> list[range]:
        """Return the range of rows that came from each of the `count` names that the dataset was loaded from."""
        entries = [source.entry for source in self._sources]
        ends = np.searchsorted(self._kept, self._starts[np.searchsorted(entries, np.arange(count + 1))])
        return [range(*pair) for pair in pairwise(ends.tolist())]

    def place(self, index: int) -> str:
        """Return a row's file and line."""
        return self._place(self._kept[index])

    def require_answers(self, why: str) -> None:
        if self.missing_answers:
            raise UserError(
                f"{self._place(self._unanswered[0])} has no answer ({self.missing_answers:,} of {len(self):,} rows "
                f"have none): {why.rstrip('.')}. Set data.drop_unanswered=true to leave those rows out, or "
                "data.columns.answer if the answers are in a column that is not recognised."
            )

    def hold_out(self, config: DataConfig, validation: "Dataset | None") -> None:
        """Mark the rows that training must skip. `validation` holds all of `config.val_files`."""
        self.held_out = self.also_in_validation(config, validation)

    def also_in_validation(self, config: DataConfig, validation: "Dataset | None") -> np.ndarray:
        if not (names := held_out_names(config)):
            return np.zeros(len(self), dtype=bool)
        if validation is None or names != config.val_files:
            validation = Dataset.load(names, config)
        return is_among(*self.questions_and_answers(), validation.questions_and_answers())

    def questions_and_answers(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a hash of each row's question, and one of its answer."""
        return self._fact("question_key")[self._kept], self._fact("answer_sum")[self._kept]

    def shared_prompts(self, other: "Dataset") -> int:
        return len(np.intersect1d(self.questions_and_answers()[0], other.questions_and_answers()[0]))

    def earlier_fingerprints(self) -> list[str]:
        """Return the fingerprints that earlier versions gave these files."""
        keys, sums = self._fact("prompt_key"), self._fact("answer_sum")
        for table, start in zip(self._tables, self._starts, strict=False):
            rows = np.flatnonzero(keys[start : start + len(table)]).tolist()
            if rows and table.is_table and self._find_layout(tuple(table.row(rows[0]))).is_one_column:
                continue
            for offset in rows:
                row = table.row(offset)
                keys[start + offset] = earlier_fingerprints.prompt_key(row, self._find_layout(tuple(row)))
        if self._config.drop_unanswered:
            keys[sums == 0] = 0
        return [earlier_fingerprints.fingerprint(keys, self._config, sums)]

    def files(self) -> list[dict[str, Any]]:
        """Return each file's name, its layouts and its number of rows, those left out included."""
        files = []
        for source, table in zip(self._sources, self._tables, strict=True):
            layouts = [name for chunk in table.chunks("layout") for name in chunk.unique().drop_null().to_pylist()]
            files.append({"name": source.name, "layouts": list(dict.fromkeys(layouts)), "rows": len(table)})
        return files

    @functools.cached_property
    def rows_by_source(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        start = 0
        for source, table in zip(self._sources, self._tables, strict=True):
            for chunk in table.chunks("data_source"):
                first, last = np.searchsorted(self._kept, [start, start + len(chunk)])
                for entry in chunk.take(self._kept[first:last] - start).value_counts().to_pylist():
                    counts[entry["values"] or source.label] += entry["counts"]
                start += len(chunk)
        return dict(counts.most_common())

    def notes(self, environment_grades: bool = False) -> list[str]:
        """Return the lines that describe the dataset at the start of a run."""
        files = [
            f"{file['name']}: {file['rows']:,} rows, layout {' and '.join(file['layouts'])}" for file in self.files()
        ]
        notes = _shortened(files, "files")
        sources = _shortened([f"{name} {count:,}" for name, count in self.rows_by_source.items()], "sources")
        code = f", {self.code_rows:,} of them code" if self.has_code else ""
        notes.append(
            f"{len(self):,} rows{code}; {self.distinct_prompts:,} distinct prompts. Sources: {', '.join(sources)}."
        )
        notes += self._dropped_notes()
        if duplicates := len(self) - self.distinct_prompts:
            notes.append(f"Duplicate rows: {duplicates:,}. They are kept; data.drop_duplicates=true leaves them out.")
        if self.conflicting_prompts:
            notes.append(f"Prompts that occur with different answers: {self.conflicting_prompts:,}.")
        if self.missing_answers and environment_grades:
            notes.append(f"Rows with no answer: {self.missing_answers:,}. The environment's grade() needs none.")
        elif self.missing_answers:
            notes.append(
                f"Rows with no answer: {self.missing_answers:,}. The first: {self._place(self._unanswered[0])}."
            )
        notes += [*left_out_notes(self._tables, self._kept, self.place), *self._doubts()]
        if self.held_out.any():
            first = self.place(int(self.held_out.argmax()))
            notes.append(f"{held_out_note(int(self.held_out.sum()), len(self))} The first: {first}.")
        return [printable(note) for note in notes]

    def _doubts(self) -> Iterator[str]:
        """Yield a note for each kind of row that may have been misread."""
        commas = self._fact("has_comma")
        in_a_file_with_commas = np.repeat(
            [part.any() for part in np.split(commas, self._starts[1:-1])], np.diff(self._starts)
        )
        doubts = {
            "Answers like 2,5, which are read as two numbers: {}. If that is a decimal comma, write 2.5.": commas,
            "Answers like 1.250, which are ambiguous in a file with decimal commas, and are read as 1.25: {}. "
            "If the dot separates thousands, write 1250.": self._fact("has_dot") & in_a_file_with_commas,
            "Rows that look like code, but have no tests in a known layout, and so get the math instruction: {}. "
            "Name the tests' column in data.columns.answer, or add a column `ability`.": self._fact("looks_like_code"),
        }
        for text, flags in doubts.items():
            if len(rows := self._kept[flags[self._kept]]):
                yield text.format(f"{len(rows):,}. The first: {self._place(rows[0])}")

    def source_numbers(self) -> np.ndarray:
        """Return, for each row, the index of its source in `rows_by_source`."""
        names = pa.array(list(self.rows_by_source))
        numbers = [
            pc.index_in(chunk.fill_null(source.label), names).fill_null(0).to_numpy()
            for source, table in zip(self._sources, self._tables, strict=True)
            for chunk in table.chunks("data_source")
        ]
        return np.concatenate(numbers)[self._kept]

    def _dropped_notes(self) -> list[str]:
        counts = ", ".join(f"{count:,} {why}" for why, count in self.dropped.items() if count)
        notes = [f"Rows left out: {counts}."] if counts else []
        if len(self._bad):
            part, offset = locate(self._starts, self._bad[0])
            notes.append(f"The first bad one: {self._place(self._bad[0])}: {self._tables[part].cell('fault', offset)}.")
        return notes

    def _fact(self, name: str) -> np.ndarray:
        return np.concatenate([table.numbers(name) for table in self._tables])

    def _place(self, position: int) -> str:
        part, offset = locate(self._starts, position)
        table = self._tables[part]
        return self._sources[part].place(table.cell("number", offset), table.is_table)


def _shortened(items: list[str], what: str) -> list[str]:
    return items if len(items) <= _LISTED else [*items[: _LISTED - 1], f"and {len(items) - _LISTED + 1:,} more {what}"]
