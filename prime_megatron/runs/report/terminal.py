"""What `report` and `score` print."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from prime_megatron.runs.report.best_of_n import Summary, curve_table, gain_lines
from prime_megatron.runs.report.comparison import Comparison
from prime_megatron.runs.report.scores import describe_figures
from prime_megatron.support.text import on_one_line


def print_comparisons(comparisons: Sequence[Comparison]) -> None:
    for comparison in comparisons:
        print_lines([comparison.title])
        _print_table(comparison.table())
        print_lines([*comparison.differences(), ""])
    notes = dict.fromkeys(note for comparison in comparisons for note in comparison.notes)
    print_lines(f"Note: {note}" for note in notes)


def print_scores(summary: Summary) -> None:
    """Print each source's figures, and then its curve over N."""
    for source, figures in summary.items():
        print_lines([f"{source}: " + ", ".join(f"{name} {value}" for name, value in describe_figures(figures).items())])
    for source, figures in summary.items():
        if "curve" in figures:
            print_lines(["", f"Best-of-N on {source}, in percent, with 95% intervals over problems."])
            _print_table(curve_table(figures))
            print_lines(gain_lines({source: figures}))
    if any("n" in figures and "curve" not in figures for figures in summary.values()):
        print("Note: these scores were stored without intervals or a curve over N. Run `score` again to get them.")


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(on_one_line(line))


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    """Align the first column left and the others right. No cell is folded or cut, however narrow the terminal is."""
    rows = [list(map(on_one_line, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        print("  ".join([row[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))]))
