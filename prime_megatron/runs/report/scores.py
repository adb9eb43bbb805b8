"""The page of `score`: its figures, and the solutions that the reward model got most wrong. It has no script."""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from prime_megatron.runs.report.encoding import asset, digest
from prime_megatron.runs.report.excerpts import shorten
from prime_megatron.support.files import replacing
from prime_megatron.support.text import printable

MAX_SHOWN = 30
_MAX_STEPS, _MAX_CHARACTERS = 200, 1500
_LABELS = {
    "solutions": "solutions",
    "f1": "F1",
    "erroneous_accuracy": "first error found",
    "correct_accuracy": "right ones passed",
    "step_auc": "step AUC",
    "n": "N",
    "mean_accuracy": "mean accuracy",
    "best_by_minimum": "best by minimum",
    "best_by_product": "by product",
    "best_by_last_step": "by last step",
    "weighted_vote": "weighted vote",
    "majority_vote": "majority vote",
    "pass_at_n": "pass@N",
}


def describe_figures(figures: Mapping[str, Any]) -> dict[str, str]:
    """Format each figure, by its label. The F1's two accuracies say how many solutions they rest on."""
    formats = {"solutions": "{:,}", "n": "{}", "step_auc": "{:.3f}"}
    described = {}
    for name in (name for name in _LABELS if name in figures):
        text = "-" if figures[name] is None else formats.get(name, "{:.1%}").format(figures[name])
        if name in ("erroneous_accuracy", "correct_accuracy"):
            text += f" of {figures[name.replace('accuracy', 'solutions')]:,}"
        described[_LABELS[name]] = text
    return described


def write_score_report(
    out: Path, title: str, summary: Mapping[str, Mapping[str, Any]], rows: Sequence[Mapping[str, Any]], threshold: float
) -> None:
    figures = {source: describe_figures(each) for source, each in summary.items()}
    columns = [label for label in _LABELS.values() if any(label in each for each in figures.values())]
    table = _cells("th", ["source", *columns])
    table += "".join(
        _cells("td", [source, *(each.get(name, "") for name in columns)]) for source, each in figures.items()
    )
    missed = "".join(_solution(row, threshold) for row in rows) or "<p>None, or the solutions have no labels.</p>"
    style = asset("page.css")
    page = Template(asset("scores.html")).substitute(
        style=style,
        style_hash=digest(style),
        title=_text(title),
        table=table,
        threshold=f"{threshold:g}",
        missed=missed,
    )
    with replacing(out) as partial:
        partial.write_text(page, encoding="utf-8", newline="\n")


def _solution(row: Mapping[str, Any], threshold: float) -> str:
    def error(step: int) -> str:
        return "no error" if step < 0 else f"first error at step {step + 1}"

    label, lines = row["label"], []
    truth = f"The final answer's accuracy is {row['acc']}" if label is None else f"Labelled: {error(label)}"
    for index, (step, score) in enumerate(zip(row["steps"][:_MAX_STEPS], row["step_scores"], strict=False)):
        kind, value = ("muted", "n/a") if score is None else ("good" if score > threshold else "bad", f"{score:+.3g}")
        lines.append(
            f'<div class="step"><span class="muted">{index + 1}</span><b class="{kind}">{value}</b>'
            f'<span class="bad">{"labelled wrong" * (index == label)}</span>'
            f'<div class="tokens">{_text(step)}</div></div>'
        )
    return (
        f'<article class="card"><div class="row"><b>{truth}.</b><span>The model: {error(row["prediction"])}.</span>'
        f'<span class="muted">{_text(row["data_source"])}, {len(row["steps"])} steps</span></div>'
        f'<pre class="prompt">{_text(row["question"])}</pre>{"".join(lines)}</article>'
    )


def _cells(tag: str, values: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(value)}</{tag}>" for value in values) + "</tr>"


def _text(text: str) -> str:
    return escape(printable(shorten(text, _MAX_CHARACTERS)))
