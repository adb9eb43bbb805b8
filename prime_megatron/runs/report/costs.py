"""What a run has spent by each step: the axes that its curves can be drawn against."""

from collections.abc import Iterator
from pathlib import Path

from prime_megatron.runs.metrics import METRICS_FILE, Journal, Record, finite

AXES = {
    "steps": "Steps",
    "responses": "Responses sampled",
    "tokens": "Tokens generated",
    "seconds": "Seconds of training",
}
"""The title of each axis, by the name that `--x` takes."""
LARGEST_VALUE = 1e100
"""A value beyond this counts as not finite, so that sums and squares cannot overflow."""


def usable(value: object) -> float | None:
    number = finite(value)
    return number if number is not None and abs(number) <= LARGEST_VALUE else None


def records_with_costs(folder: Path) -> Iterator[tuple[Record, dict[str, float]]]:
    """Yield a run's records in order of step, each with the totals so far. Seconds leave out evaluations."""
    totals, last_step = dict.fromkeys(AXES, 0.0), -1
    for record in Journal(folder / METRICS_FILE):
        if not last_step < record["step"] < 2**53:
            continue
        totals["steps"] = last_step = record["step"]
        tokens, length = usable(record.get("rollout/tokens")), usable(record.get("rollout/response_length"))
        if tokens and length and "rollout/total_responses" not in record:  # version 0.1.0 did not count them
            record["rollout/total_responses"] = totals["responses"] + round(min(tokens / length, 1e12))
        totals["responses"] = usable(record.get("rollout/total_responses")) or totals["responses"]
        totals["tokens"] += tokens or 0
        totals["seconds"] += usable(record.get("time/step")) or 0
        yield record, dict(totals)
