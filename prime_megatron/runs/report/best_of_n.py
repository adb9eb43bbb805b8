"""Showing the best-of-N figures that `score` and `eval` store: as panels, as a table, and as rows of a CSV."""

from collections.abc import Iterator, Mapping
from typing import Any

from prime_megatron.runs.report.panels import Line, Panel
from prime_megatron.runs.report.spreadsheet import Cell
from prime_megatron.support.intervals import Estimate

RULES = {
    "mean_accuracy": "mean accuracy",
    "best_by_minimum": "best by minimum",
    "best_by_product": "best by product",
    "best_by_last_step": "best by last step",
    "weighted_vote": "weighted vote",
    "majority_vote": "majority vote",
    "pass_at_n": "pass@N",
}
"""The label of each rule for choosing a solution, by its key in summary.json."""
Summary = Mapping[str, Mapping[str, Any]]
"""The figures of each data source, as in summary.json."""


def best_of_n_panels(summary: Summary) -> list[Panel]:
    """Make a panel for each source that has best-of-N."""
    panels = []
    for source, figures in summary.items():
        lines = [
            Line(RULES[rule], RULES[rule], list(curve), list(curve.values()), [False] * len(curve))
            for rule, curve in _curves(figures).items()
        ]
        if lines:
            title = f"{source} ({figures['problems']:,} problems)"
            panels.append(Panel("Solutions per problem, N", "Accuracy", lines, True, title, is_doubling=True))
    return panels


def best_of_n_rows(summary: Summary) -> Iterator[list[Cell]]:
    yield ["source", "rule", "n", "problems", "mean", "low", "high"]
    for source, figures in summary.items():
        for rule, curve in _curves(figures).items():
            for n, each in curve.items():
                bounds = [each.low, each.high] if each.low < each.high else [None, None]
                yield [source, rule, n, int(figures["problems"]), each.value, *bounds]


def curve_table(figures: Mapping[str, Any]) -> list[list[str]]:
    """Return the headings, and a row for each rule with its accuracy at each N. It is empty without best-of-N."""
    curves = _curves(figures)
    sizes = sorted({n for curve in curves.values() for n in curve})
    rows = [[RULES[rule], *(_percent(curve.get(n)) for n in sizes)] for rule, curve in curves.items()]
    return [["N", *map(str, sizes)], *rows] if rows else []


def gain_lines(summary: Summary) -> Iterator[str]:
    """Say whether each rule that needs the reward model differs from the majority vote, which needs none."""
    for source, figures in summary.items():
        for rule, stored in figures.get("gain_over_majority", {}).items():
            gain = Estimate(**stored)
            yield (
                f"{source}: {RULES[rule]} against majority vote, at N = {figures['n']}: {100 * gain.value:+.1f} points "
                f"({100 * gain.low:+.1f} to {100 * gain.high:+.1f}), "
                f"{'beyond' if gain.excludes_zero() else 'within'} the noise."
            )


def _curves(figures: Mapping[str, Any]) -> dict[str, dict[int, Estimate]]:
    """Return each rule's accuracy by N. A summary that was stored without a curve has one point, with no interval."""
    if "curve" not in figures:
        values = {rule: float(figures[rule]) for rule in RULES if figures.get(rule) is not None}
        return {rule: {int(figures["n"]): Estimate(value, value, value)} for rule, value in values.items()}
    curves = {
        rule: {int(point["n"]): Estimate(**point[rule]) for point in figures["curve"] if rule in point}
        for rule in RULES
    }
    return {rule: curve for rule, curve in curves.items() if curve}


def _percent(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    interval = f" ({100 * estimate.low:.0f}-{100 * estimate.high:.0f})" if estimate.low < estimate.high else ""
    return f"{100 * estimate.value:.1f}{interval}"
