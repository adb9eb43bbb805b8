"""A run's metrics as curves of a bounded size."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

from prime_megatron.runs.metrics import Record, finite
from prime_megatron.runs.report.encoding import to_json

MAX_CURVES = 400
_MAX_NAME_CHARACTERS = 200
_MAX_POINTS = 1_500
_POINT_BYTES = 32  # a step and a value, with room to spare
_MAX_GAPS = 20


class Curves:
    """Gathers a run's records into a curve for each metric. Values are packed doubles, NaN for a non-finite one."""

    def __init__(self) -> None:
        self._curves: dict[str, tuple[array[float], array[float]]] = {}

    def add(self, record: Record) -> None:
        for name, value in record.items():
            if name == "step" or not (value is None or isinstance(value, int | float)):
                continue
            if name not in self._curves:
                self._curves[name] = (array("d"), array("d"))
            steps, values = self._curves[name]
            number = finite(value)
            steps.append(record["step"])
            values.append(math.nan if number is None else number)

    def describe(self, budget_bytes: int) -> tuple[dict[str, Any], list[str]]:
        """The curves by metric name, and notes on what was thinned."""
        # Per-source curves (reward/acc/SOURCE) are the first to go, as there can be any number of them.
        names = sorted(self._curves, key=lambda name: name.count("/"))
        names = [name for name in names if len(name) <= _MAX_NAME_CHARACTERS][:MAX_CURVES]
        points = max(40, min(_MAX_POINTS, budget_bytes // (_POINT_BYTES * max(1, len(names)))))
        curves = {}
        for name in names:
            curve = _describe(*self._curves[name], points)
            budget_bytes -= len(to_json({name: curve}))
            if budget_bytes >= 0:
                curves[name] = curve
        notes = []
        if len(curves) < len(self._curves):
            notes.append(f"{len(curves)} of {len(self._curves)} metrics are shown.")
        if (span := max((curve["span"] for curve in curves.values()), default=1)) > 1:
            notes.append(
                f"Long curves are thinned: a point is the mean of up to {span} steps, "
                "and the band around it reaches their lowest and highest value, so spikes remain."
            )
        return curves, notes


def _describe(steps: Sequence[float], values: Sequence[float], points: int) -> dict[str, Any]:
    """Thin a curve to about `points`, each with the `low` and `high` of its steps. `gaps` are non-finite steps."""
    gaps = [int(step) for step, value in zip(steps, values, strict=True) if math.isnan(value)]
    kept = [(step, value) for step, value in zip(steps, values, strict=True) if not math.isnan(value)]
    # A thinned point costs about twice a plain one.
    span = 1 if len(kept) <= points else math.ceil(2 * len(kept) / points)
    buckets = [kept[start : start + span] for start in range(0, len(kept), span)]
    curve = {
        "x": [int(bucket[-1][0]) for bucket in buckets],
        "y": [_short(sum(value / len(bucket) for _, value in bucket)) for bucket in buckets],
        "span": span,
        "last": _short(kept[-1][1]) if kept else None,
        "mean": _short(sum(value / len(kept) for _, value in kept)) if kept else None,
        "count": len(kept),
        "gaps": gaps[:_MAX_GAPS],
        "gap_count": len(gaps),
    }
    if span > 1:
        curve["low"] = [_short(min(value for _, value in bucket)) for bucket in buckets]
        curve["high"] = [_short(max(value for _, value in bucket)) for bucket in buckets]
    return curve


def _short(value: float) -> float:
    return float(f"{max(-1e300, min(value, 1e300)):.5g}")
