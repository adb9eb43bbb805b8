"""One metric of one arm: each seed's curve, and their mean with its interval at each step."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from statistics import fmean

from prime_megatron.errors import UserError
from prime_megatron.runs.history import period_starts
from prime_megatron.runs.metrics import CHANGES_FILE, Journal
from prime_megatron.runs.report.arms import Arm
from prime_megatron.runs.report.costs import AXES, records_with_costs, usable
from prime_megatron.runs.report.folders import Run, reading
from prime_megatron.runs.report.titles import counted, format_value
from prime_megatron.support.intervals import Estimate, mean_estimate

DEFAULT_METRICS = ("val/acc", "val/score", "val/f1", "val/loss", "reward/acc", "reward/score", "sft/loss", "prm/loss")
"""Without `--metric`, the first of these that any run has is shown."""


@dataclass
class SeedCurve:
    """A run's finite values of one metric, with what it had spent at each."""

    run: Run
    values: list[float] = field(default_factory=list)
    costs: dict[str, list[float]] = field(default_factory=lambda: {axis: [] for axis in AXES})
    notes: list[str] = field(default_factory=list)

    @property
    def steps(self) -> list[float]:
        return self.costs["steps"]


@dataclass(frozen=True)
class Point:
    """The mean at one step, over the seeds that reached it. `costs` has their mean place on each axis."""

    costs: dict[str, float]
    seeds: int
    mean: Estimate


class ArmCurve:
    """An arm's curve, which goes as far as its longest seed. A seed that stops early drops out of the mean."""

    def __init__(self, arm: Arm, metric: str, seeds: Sequence[SeedCurve]) -> None:
        self.arm, self.metric, self.seeds = arm, metric, seeds
        longest = max(seeds, key=lambda seed: (seed.steps[-1], len(seed.steps)))
        self.steps = longest.steps
        self.points = [self.at_step(step) for step in self.steps]

    def has(self, axis: str) -> bool:
        """Tell whether the runs count this cost. `sft` and `train-prm` sample no responses."""
        return axis == "steps" or all(seed.costs[axis][-1] > 0 or not seed.steps[-1] for seed in self.seeds)

    def values_at(self, step: float) -> list[float]:
        return [interpolate(seed.steps, seed.values, step) for seed in self._seeds_at(step)]

    def at_step(self, step: float) -> Point:
        seeds = self._seeds_at(step)
        costs = {axis: fmean([interpolate(seed.steps, seed.costs[axis], step) for seed in seeds]) for axis in AXES}
        return Point(costs | {"steps": step}, len(seeds), mean_estimate(self.values_at(step)))

    def step_at(self, axis: str, cost: float) -> float | None:
        """Find the last step, which may be fractional, at which the arm had spent this much. None before its start."""
        later = None
        for point in reversed(self.points):
            if point.costs[axis] <= cost:
                around = [point, later or point]
                return interpolate(
                    [each.costs[axis] for each in around], [each.costs["steps"] for each in around], cost
                )
            later = point
        return None

    def notes(self) -> Iterator[str]:
        """Say which seeds are not in the whole curve, and why."""
        for run in self.arm.runs:
            if all(seed.run is not run for seed in self.seeds):
                yield f"{run.name} has no {self.metric}, and is left out."
        for seed in self.seeds:
            yield from seed.notes
            if seed.steps[-1] < self.steps[-1]:
                last = format_value(self.metric, seed.values[-1])
                yield (
                    f"{seed.run.name} has no {self.metric} after step {seed.steps[-1]:,}, where it was {last}. "
                    f"Later means of {self.arm.name} are without it, which flatters the arm if that seed failed."
                )

    def _seeds_at(self, step: float) -> list[SeedCurve]:
        return [seed for seed in self.seeds if seed.steps[0] <= step <= seed.steps[-1]]


def interpolate(places: Sequence[float], values: Sequence[float], at: float) -> float:
    """Read a curve between its points, whose places ascend. Beyond either end it has the value of that end."""
    after = min(bisect_left(places, at), len(places) - 1)
    if not after or places[after] <= at:
        return values[after]
    share = (at - places[after - 1]) / (places[after] - places[after - 1])
    return values[after - 1] + share * (values[after] - values[after - 1])


def read_arm_curves(arms: Sequence[Arm], metrics: Sequence[str]) -> dict[str, list[ArmCurve]]:
    """Return, by metric, the curves of the arms that have it. Without `metrics`, look for a default one."""
    logged: set[str] = set()
    with reading():
        seeds = {run: _read_seed(run, metrics or DEFAULT_METRICS, logged) for arm in arms for run in arm.runs}
    curves = {}
    for metric in metrics or DEFAULT_METRICS:
        having = {arm: [seeds[run][metric] for run in arm.runs if metric in seeds[run]] for arm in arms}
        if any(having.values()):
            curves[metric] = [ArmCurve(arm, metric, own) for arm, own in having.items() if own]
            if not metrics:
                break
        elif metrics:
            near = get_close_matches(metric, logged - {metric, "step"}, n=5, cutoff=0.4)
            hint = f" The nearest names are: {', '.join(near)}." if near else ""
            raise UserError(f"No run has a finite value of the metric {metric!r}.{hint}")
    return curves


def _read_seed(run: Run, metrics: Sequence[str], logged: set[str]) -> dict[str, SeedCurve]:
    """Read the curves that the run has of these metrics, and add the names of all its metrics to `logged`."""
    found: dict[str, list[tuple[float | None, dict[str, float]]]] = defaultdict(list)
    for record, costs in records_with_costs(run.folder):
        logged.update(record)
        for metric in metrics:
            if metric in record:
                found[metric].append((usable(record[metric]), costs))
    changes = [record["step"] for record in Journal(run.folder / CHANGES_FILE)]
    starts, curves = period_starts(run.folder), {}
    for metric, rows in found.items():
        curve = SeedCurve(run)
        start = max((step for step in starts if step <= rows[-1][1]["steps"]), default=0)
        if metric.startswith("val/") and rows[0][1]["steps"] < start:
            rows = [(value, costs) for value, costs in rows if costs["steps"] >= start]
            curve.notes.append(f"{run.name} is left out before step {start:,}, when its validation or grading changed.")
        elif changes:
            curve.notes.append(f"{run.name} changed its settings after step {changes[-1]:,}.")
        for value, costs in rows:
            if value is not None:
                curve.values.append(value)
                for axis, cost in costs.items():
                    curve.costs[axis].append(cost)
        if missing := len(rows) - len(curve.values):
            curve.notes.append(f"{run.name} has a {metric} that is not finite at {counted(missing, 'step')}.")
        if curve.values:
            curves[metric] = curve
    return curves
