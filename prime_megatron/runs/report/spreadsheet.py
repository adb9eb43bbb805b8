"""The numbers behind a figure, as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from prime_megatron.runs.report.comparison import Comparison
from prime_megatron.runs.report.costs import AXES
from prime_megatron.support.text import on_one_line

Cell = str | float | None
_NOT_TEXT = re.compile(r'[ "]*([-=+@＝＋－＠]|[.$]?[0-9][-+0-9.,:/%eE ]*$)')
"""Matches text that a spreadsheet would run as a formula, or turn into a number or a date. It gets an apostrophe."""


def to_csv(rows: Iterable[Sequence[Cell]]) -> bytes:
    """Encode rows for a spreadsheet. Excel reads UTF-8 only after a byte order mark, which plain ASCII does without."""
    file = io.StringIO()
    csv.writer(file).writerows([_cell(value) for value in row] for row in rows)
    return file.getvalue().encode("ascii" if file.getvalue().isascii() else "utf-8-sig")


def comparison_rows(comparisons: Sequence[Comparison]) -> Iterator[list[Cell]]:
    """Yield the headings, and a row for each metric, arm and step, with its place on every axis."""
    yield ["arm", "metric", *AXES, "seeds", "mean", "low", "high"]
    for curve in dict.fromkeys(curve for comparison in comparisons for curve in comparison.curves):
        counted = [axis for axis in AXES if curve.has(axis)]
        for point in curve.points:
            costs = [point.costs[axis] if axis in counted else None for axis in AXES]
            bounds = [point.mean.low, point.mean.high] if point.seeds > 1 else [None, None]
            yield [curve.arm.name, curve.metric, *costs, point.seeds, point.mean.value, *bounds]


def _cell(value: Cell) -> str:
    if not isinstance(value, str):
        return "" if value is None else f"{value:.12g}"
    # Where the separator is a semicolon, one in the text starts a new cell.
    return ";".join(f"'{part}" if _NOT_TEXT.match(part) else part for part in on_one_line(value).split(";"))
