"""What the page says about each run, within a size that does not depend on the runs."""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from prime_megatron.config.keys import by_dotted_key
from prime_megatron.errors import UserError
from prime_megatron.runs.best_model import better_models, collapse_notice
from prime_megatron.runs.checkpoints import MANIFEST, Checkpoints
from prime_megatron.runs.history import History, period_starts
from prime_megatron.runs.metrics import CHANGES_FILE, METRICS_FILE, OUTCOME_FILE, WARNINGS_FILE, Journal, finite
from prime_megatron.runs.progress import format_duration
from prime_megatron.runs.report.curves import Curves
from prime_megatron.runs.report.encoding import to_json
from prime_megatron.runs.report.excerpts import describe_samples, shorten

MAX_RUNS = 32
# Shared by all the runs of a page. With them the page stays under 10 MB.
_CURVES_BYTES = 2_500_000
_SAMPLES_BYTES = 5_200_000
_WARNINGS_BYTES = 300_000
_CONFIG_BYTES = 1_000_000
_MAX_CONFIG_CHARACTERS = 100_000
_MAX_MESSAGE_CHARACTERS = 1_000
_CONFIG_FILE = "config.yaml"


def describe_runs(run_dirs: Sequence[Path]) -> list[dict[str, Any]]:
    """Gather the page's data for each run. A folder that is named twice appears once."""
    for folder in run_dirs:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. `report` takes the run.dir of one or more runs.")
        if not any((folder / name).exists() for name in (METRICS_FILE, _CONFIG_FILE, OUTCOME_FILE)):
            raise UserError(f"{folder} is not a run's folder: it has neither {METRICS_FILE} nor {_CONFIG_FILE}.")
    folders = list(dict.fromkeys(folder.resolve() for folder in run_dirs))
    if not 1 <= len(folders) <= MAX_RUNS:
        raise UserError(f"A report shows from 1 to {MAX_RUNS} runs, not {len(folders)}.")
    # The shortest names that tell the runs apart: a/seed0 and b/seed0.
    root = os.path.commonpath([folder.parent for folder in folders])
    try:
        return [_describe(folder, str(folder.relative_to(root)), len(folders)) for folder in folders]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _describe(folder: Path, name: str, run_count: int) -> dict[str, Any]:
    curves, history, responses = Curves(), History(period_starts(folder)), 0
    for record in Journal(folder / METRICS_FILE):
        tokens, length = finite(record.get("rollout/tokens")), finite(record.get("rollout/response_length"))
        if tokens and length and "rollout/total_responses" not in record:  # version 0.1.0 did not count them
            record["rollout/total_responses"] = responses = responses + round(min(tokens / length, 1e12))
        curves.add(record)
        history.add(record)
    summary, outcome = history.summary, _read(folder / OUTCOME_FILE, _MAX_MESSAGE_CHARACTERS).strip()
    described_curves, curve_notes = curves.describe(_CURVES_BYTES // run_count)
    warnings, warning_notes = _messages(folder, WARNINGS_FILE, _WARNINGS_BYTES // run_count)
    onsets = [warning["since"] for warning in warnings if "since" in warning]
    samples, sample_notes = describe_samples(folder, _SAMPLES_BYTES // run_count, onsets[:3])
    return {
        "name": name,
        "status": outcome or _unfinished(folder),
        "collapsed": collapse_notice(folder, history, outcome),
        "remarks": [*better_models(folder, history), *summary.caveats()],
        "period_starts": history.period_starts[-100:],
        "validation": _validation_fingerprint(folder),
        "step": summary.step,
        "duration": format_duration(summary.seconds),
        "held_out": {name: [summary.first[name], summary.last[name]] for name in summary.shown_metrics()},
        "peaks": summary.peak,
        "changes": _messages(folder, CHANGES_FILE, _WARNINGS_BYTES // 3 // run_count)[0],
        "curves": described_curves,
        "samples": samples,
        "warnings": warnings,
        **_config(folder, _CONFIG_BYTES // run_count),
        "notes": {"curves": curve_notes, "samples": sample_notes, "warnings": warning_notes},
    }


def _validation_fingerprint(folder: Path) -> str | None:
    """Return the fingerprint of `data.val_files` from the run's newest checkpoint, if it has one."""
    checkpoints = Checkpoints(folder)
    try:
        manifest = json.loads((checkpoints.path(checkpoints.steps()[0]) / MANIFEST).read_bytes())
        return shorten(str(manifest["contents"]["data.val_files"]), 64)
    except (LookupError, OSError, TypeError, ValueError):  # no checkpoint, one of an older version, or a damaged one
        return None


def _read(path: Path, limit: int) -> str:
    return shorten(path.read_text(encoding="utf-8", errors="replace"), limit) if path.is_file() else ""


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


def _config(folder: Path, budget_bytes: int) -> dict[str, Any]:
    text = _read(folder / _CONFIG_FILE, _MAX_CONFIG_CHARACTERS)
    whole = {"config": text, "settings": _settings(text)}
    if len(to_json(whole)) <= budget_bytes:
        return whole
    return {"config": shorten(text, budget_bytes // 12), "settings": {}}  # An escaped character takes up to 12 bytes.


def _settings(config: str) -> dict[str, str]:
    """The config by dotted key, for comparing runs. A run of another version need not fit today's schema."""
    try:
        # Aliases are refused: a resolved config has none, and they can expand without bound.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(config, yaml.SafeLoader)):
            return {}
        values = yaml.safe_load(config)
        settings = by_dotted_key(values) if isinstance(values, dict) else ()
        return {key: "null" if value is None else str(value) for key, value in settings}
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}  # The page still shows the file's text.
