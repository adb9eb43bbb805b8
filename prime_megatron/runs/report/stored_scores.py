"""Finding and reading the results that `score` has stored."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prime_megatron.errors import UserError
from prime_megatron.runs.report.best_of_n import Summary, best_of_n_rows, curve_table, gain_lines
from prime_megatron.runs.report.folders import is_run, reading, search, short_names
from prime_megatron.runs.report.scores import describe_figures


def find_scores(path: Path) -> list[Path]:
    """Return the folders of `score`'s results in `path`, unless it holds training runs, which come first."""
    with reading():
        if not path.is_dir() or any(search(path, is_run)):
            return []
        return list(search(path, _is_scores))


def _is_scores(folder: Path) -> bool:
    return (folder / "summary.json").is_file() and (folder / "solutions.jsonl").is_file()


def read_scores(folders: Sequence[Path]) -> Summary:
    """Read the summaries in these folders into one. With several, each source's name starts with its folder's."""
    merged: dict[str, Mapping[str, Any]] = {}
    for folder, name in zip(folders, short_names(folders), strict=True):
        path = folder / "summary.json"
        with reading():
            text = path.read_bytes()
        try:
            summary = json.loads(text)
            _check(summary)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"{path} is damaged, or is not from `score` ({type(error).__name__}: {error}).") from error
        prefix = f"{name.removesuffix('/score')}: " if len(folders) > 1 else ""
        merged |= {prefix + source: figures for source, figures in summary.items()}
    return merged


def _check(summary: Summary) -> None:
    """Format every figure once, so that a damaged one fails before anything is printed or written."""
    tables = [(describe_figures(figures), curve_table(figures)) for figures in summary.values()]
    json.dumps([tables, list(best_of_n_rows(summary)), list(gain_lines(summary))], allow_nan=False)
