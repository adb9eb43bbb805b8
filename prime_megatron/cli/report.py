"""`report`: a page, a figure or a CSV about runs, or about the results of `score`."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from prime_megatron.errors import UserError
from prime_megatron.runs.report import write_file
from prime_megatron.runs.report.arms import find_arms
from prime_megatron.runs.report.best_of_n import best_of_n_panels, best_of_n_rows
from prime_megatron.runs.report.comparison import compare
from prime_megatron.runs.report.folders import find_runs
from prime_megatron.runs.report.page import runs_page
from prime_megatron.runs.report.panels import Panel, comparison_panel
from prime_megatron.runs.report.scores import scores_page
from prime_megatron.runs.report.spreadsheet import comparison_rows, to_csv
from prime_megatron.runs.report.stored_scores import find_scores, read_scores
from prime_megatron.runs.report.terminal import print_comparisons, print_lines, print_scores

_FORMATS = {".html": "html", ".htm": "html", ".csv": "csv", ".svg": "svg", ".pdf": "pdf", ".png": "png"}
_MAX_PANELS = 24


def main(arguments: Namespace) -> None:
    outs = {out: _format_of(out) for out in arguments.out}
    found = list(map(find_scores, arguments.run_dirs))
    scores = [folder for folders in found for folder in folders]
    if not scores:
        _report_runs(arguments, outs)
    elif not all(found):
        raise UserError(f"{scores[0]} holds the results of `score`, which cannot share a report with training runs.")
    elif arguments.metric or arguments.x or arguments.baseline or arguments.label:
        raise UserError("--metric, --x, --baseline and --label are for training runs, and these are `score`'s results.")
    else:
        _report_scores(list(dict.fromkeys(scores)), outs)


def _format_of(out: Path) -> str:
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name the file to write.")
    if out.suffix.lower() not in _FORMATS:
        raise UserError(f"The report's file name must end in .html, .csv, .svg, .pdf or .png, and {out} does not.")
    return _FORMATS[out.suffix.lower()]


def _report_runs(arguments: Namespace, outs: dict[Path, str]) -> None:
    outs = outs or {(arguments.run_dirs[0] if len(arguments.run_dirs) == 1 else Path()) / "report.html": "html"}
    labels = dict(arguments.label)
    arms = find_arms(find_runs(arguments.run_dirs), labels)
    comparisons = compare(arms, arguments.metric, arguments.x, labels.get(arguments.baseline, arguments.baseline))
    if not comparisons and set(outs.values()) != {"html"}:
        raise UserError("These runs have logged no accuracy, score or loss yet. Name another metric with --metric.")
    print_comparisons(comparisons)
    for out, file_format in outs.items():
        if file_format == "html":
            _write(out, runs_page(arms, comparisons))
        elif file_format == "csv":
            _write(out, to_csv(comparison_rows(comparisons)))
        else:
            has_bands = any(len(curve.seeds) > 1 for each in comparisons for curve in each.curves)
            caption = "Mean and 95% interval over seeds" if has_bands else ""
            columns = len(set(arguments.x)) if len(set(arguments.x)) > 1 else min(2, len(comparisons))
            _write(out, _figure(list(map(comparison_panel, comparisons)), columns, caption, file_format))


def _report_scores(folders: Sequence[Path], outs: dict[Path, str]) -> None:
    """Without `-o` nothing is written, since `score`'s own page is there already, and has the solutions too."""
    summary = read_scores(folders)
    panels = best_of_n_panels(summary)
    if not panels and set(outs.values()) - {"html"}:
        raise UserError(
            "These scores have no best-of-N, which needs several solutions to a problem, each with an `acc`."
        )
    print_scores(summary)
    for out, file_format in outs.items():
        if file_format == "html":
            _write(out, scores_page(", ".join(map(str, folders)), summary))
        elif file_format == "csv":
            _write(out, to_csv(best_of_n_rows(summary)))
        else:
            has_bands = any("curve" in figures for figures in summary.values())
            caption = "Mean and 95% interval over problems" if has_bands else ""
            _write(out, _figure(panels, min(2, len(panels)), caption, file_format))


def _figure(panels: Sequence[Panel], columns: int, caption: str, file_format: str) -> bytes:
    if len(panels) > _MAX_PANELS:
        raise UserError(
            f"A figure has up to {_MAX_PANELS} panels, and this one needs {len(panels)}. A .csv has no limit."
        )
    from prime_megatron.runs.report.figure import draw  # matplotlib takes a second to import

    return draw(panels, columns, caption, file_format, lambda message: print_lines([f"Warning: {message}"]))


def _write(out: Path, content: bytes) -> None:
    write_file(out, content)
    print_lines([f"Report: {out}"])
