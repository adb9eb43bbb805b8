"""What the page says about each run, within a size that does not depend on the runs' lengths."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prime_megatron.runs.best_model import better_models, collapse_notice
from prime_megatron.runs.history import History, period_starts
from prime_megatron.runs.metrics import CHANGES_FILE, METRICS_FILE, OUTCOME_FILE, WARNINGS_FILE, Journal, finite
from prime_megatron.runs.progress import format_duration
from prime_megatron.runs.report.costs import AXES, records_with_costs
from prime_megatron.runs.report.curves import Curves
from prime_megatron.runs.report.encoding import to_json
from prime_megatron.runs.report.excerpts import describe_samples, shorten
from prime_megatron.runs.report.folders import Run, read_text

SHARING_RUNS = 32
"""Up to so many runs share the budgets below, which keep the page under 10 MB. Further ones add curves and configs."""
_CURVES_BYTES = 2_400_000
_SAMPLES_BYTES = 5_200_000
_WARNINGS_BYTES = 300_000
_CONFIG_BYTES = 1_000_000
_COST_POINTS = 3_200
_MAX_MESSAGE_CHARACTERS = 1_000


def describe_run(run: Run, run_count: int) -> dict[str, Any]:
    """Gather the page's data for one of `run_count` runs."""
    folder, sharing = run.folder, min(run_count, SHARING_RUNS)
    curves, history, spent, accuracies = Curves(), History(period_starts(folder)), [], {}
    for record, costs in records_with_costs(folder):
        curves.add(record)
        history.add(record)
        spent.append(costs)
        accuracies[record["step"]] = finite(record.get("reward/acc"))
    summary, outcome = history.summary, read_text(folder / OUTCOME_FILE, _MAX_MESSAGE_CHARACTERS).strip()
    described_curves, curve_notes = curves.describe(_CURVES_BYTES // sharing)
    warnings, warning_notes = _messages(folder, WARNINGS_FILE, _WARNINGS_BYTES // sharing)
    onsets = [warning["since"] for warning in warnings if "since" in warning]
    samples, sample_notes = describe_samples(folder, _SAMPLES_BYTES // run_count, onsets[:3])
    return {
        "name": run.name,
        "status": outcome or _unfinished(folder),
        "collapsed": collapse_notice(folder, history, outcome),
        "remarks": [*better_models(folder, history), *summary.caveats()],
        "period_starts": history.period_starts[-100:],
        "step": summary.step,
        "duration": format_duration(summary.seconds),
        "held_out": {name: [summary.first[name], summary.last[name]] for name in summary.shown_metrics()},
        "peaks": summary.peak,
        "majority": summary.majority,
        "changes": _messages(folder, CHANGES_FILE, _WARNINGS_BYTES // 3 // sharing)[0],
        "curves": described_curves,
        "costs": _costs(spent, _COST_POINTS // sharing),
        "samples": [sample | {"accuracy": accuracies.get(sample["step"])} for sample in samples],
        "warnings": warnings,
        **_config(run, _CONFIG_BYTES // sharing),
        "notes": {"curves": curve_notes, "samples": sample_notes, "warnings": warning_notes},
    }


def _costs(spent: Sequence[dict[str, float]], points: int) -> dict[str, list[float]]:
    """Thin the totals on each axis that the run counts to about `points` steps, between which the page interpolates."""
    kept = [*spent[: -1 : math.ceil(len(spent) / points) or 1], *spent[-1:]]
    counted = [axis for axis in AXES if axis == "steps" or any(costs[axis] for costs in kept)]
    return {axis: [round(costs[axis], 3) for costs in kept] for axis in counted}


def _unfinished(folder: Path) -> str:
    metrics = folder / METRICS_FILE
    if not metrics.exists():
        return "No step has been logged."
    written = datetime.fromtimestamp(metrics.stat().st_mtime, UTC)
    return f"Still running, or killed. Last logged {written:%Y-%m-%d %H:%M} UTC."


def _messages(folder: Path, name: str, budget_bytes: int) -> tuple[list[dict[str, Any]], list[str]]:
    """Return as many of a journal's messages as fit, the earliest first, and a note if some are left out."""
    kept, count = [], 0
    for record in Journal(folder / name):
        count += 1
        warning = {"step": record["step"], "message": shorten(str(record.get("message")), _MAX_MESSAGE_CHARACTERS)}
        warning |= {"since": record["since"]} if type(record.get("since")) is int else {}
        budget_bytes -= len(to_json(warning))
        if budget_bytes >= 0:
            kept.append(warning)
    notes = [f"The first {len(kept):,} of {count:,} warnings are shown; {WARNINGS_FILE} has them all."]
    return kept, notes if len(kept) < count else []


def _config(run: Run, budget_bytes: int) -> dict[str, Any]:
    whole = {"config": run.config, "settings": run.settings}
    if len(to_json(whole)) <= budget_bytes:
        return whole
    # An escaped character takes up to 12 bytes.
    return {"config": shorten(run.config, budget_bytes // 12), "settings": {}}
