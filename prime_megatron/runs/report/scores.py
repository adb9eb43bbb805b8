"""The page of `score`: its figures, best-of-N, and the solutions that the reward model got most wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import Any

from prime_megatron.runs.report.best_of_n import RULES, best_of_n_panels, gain_lines
from prime_megatron.runs.report.encoding import render_page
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
    **RULES,
}


def describe_figures(figures: Mapping[str, Any]) -> dict[str, str]:
    """Format each figure, by its label. The F1's two accuracies have their counts, and best-of-N its intervals."""
    formats = {"solutions": "{:,}", "n": "{}", "step_auc": "{:.3f}"}
    at_full_n, described = figures["curve"][-1] if "curve" in figures else {}, {}
    for name in (name for name in _LABELS if name in figures):
        text = "-" if figures[name] is None else formats.get(name, "{:.1%}").format(figures[name])
        if name in ("erroneous_accuracy", "correct_accuracy"):
            text += f" of {figures[name.replace('accuracy', 'solutions')]:,}"
        if name in RULES and name in at_full_n:
            text += f" ({100 * at_full_n[name]['low']:.1f}-{100 * at_full_n[name]['high']:.1f})"
        described[_LABELS[name]] = text
    return described


def write_score_report(
    out: Path, title: str, summary: Mapping[str, Mapping[str, Any]], rows: Sequence[Mapping[str, Any]], threshold: float
) -> None:
    missed = "".join(_solution(row, threshold) for row in rows) or "<p>None, or the solutions have no labels.</p>"
    ending = (
        "<h2>The solutions that it got most wrong</h2>"
        f'<p class="note">A step is judged right if its score is above {threshold:g}. The widest miss comes first.</p>'
    )
    with replacing(out) as partial:
        partial.write_bytes(scores_page(title, summary, ending + missed))


def scores_page(title: str, summary: Mapping[str, Mapping[str, Any]], ending: str = "") -> bytes:
    """Return the page of a summary's figures and curves. `ending` is markup that follows them."""
    figures = {source: describe_figures(each) for source, each in summary.items()}
    columns = [label for label in _LABELS.values() if any(label in each for each in figures.values())]
    table = _cells("th", ["source", *columns])
    table += "".join(
        _cells("td", [source, *(each.get(name, "-") for name in columns)]) for source, each in figures.items()
    )
    body = f'<h1>Step scores</h1><p class="muted">{_text(title)}</p>'
    body += f'<div class="card scroll"><table>{table}</table></div><div id="best-of-n"></div>{ending}'
    data = {"panels": list(map(asdict, best_of_n_panels(summary))), "gains": list(gain_lines(summary))}
    return render_page("prime-megatron score", ["scores.js"], data, body)


def _solution(row: Mapping[str, Any], threshold: float) -> str:
    def error(step: int) -> str:
        return "no error" if step < 0 else f"first error at step {step + 1}"

    label, lines = row["label"], []
    truth = f"The final answer's accuracy is {row['acc']}" if label is None else f"Labelled: {error(label)}"
    for index, (step, score) in enumerate(zip(row["steps"][:_MAX_STEPS], row["step_scores"], strict=False)):
        kind, value = ("muted", "n/a") if score is None else ("good" if score > threshold else "bad", f"{score:+.3g}")
        lines.append(
            f'<div class="step"><span class="muted">{index + 1}</span><b class="{kind}">{value}</b>'
            f'<span class="bad">{"labelled wrong" if index == label else ""}</span>'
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
