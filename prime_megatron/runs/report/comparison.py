"""The table of arms: where each arm ends, and whether the differences between them are more than noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from prime_megatron.errors import UserError
from prime_megatron.runs.report.arms import Arm, arm_named, separation_notes
from prime_megatron.runs.report.costs import AXES
from prime_megatron.runs.report.means import ArmCurve, read_arm_curves
from prime_megatron.runs.report.titles import IS_SHARE, format_change, format_value, title_of
from prime_megatron.support.intervals import difference_estimate

MAX_METRICS = 6
MAX_ARMS_IN_PAIRS = 4
"""Up to so many arms, every pair is compared. With more, each is compared with the one that ends highest."""


@dataclass(frozen=True)
class Comparison:
    """The arms' curves of one metric against one axis."""

    metric: str
    axis: str
    curves: list[ArmCurve]
    baseline: Arm | None
    notes: list[str]

    @property
    def title(self) -> str:
        return f"{title_of(self.metric)} at each arm's end: the mean over seeds, with its 95% t interval."

    def table(self) -> list[list[str]]:
        """Return the headings, and a row for each arm."""
        axes = list(dict.fromkeys(["steps", self.axis]))
        rows = [["arm", "seeds", *axes, self.metric, "95% interval"]]
        for curve in self.curves:
            end, total = curve.points[-1], len(curve.arm.runs)
            mean, low, high = (format_value(self.metric, value) for value in vars(end.mean).values())
            seeds = str(total) if end.seeds == total else f"{end.seeds} of {total}"
            costs = [_amount(end.costs[axis]) for axis in axes]
            rows.append([curve.arm.name, seeds, *costs, mean, f"{low} to {high}" if end.seeds > 1 else "-"])
        return rows

    def differences(self) -> list[str]:
        """Return a sentence for each pair of arms that is compared."""
        ranked = sorted(self.curves, key=lambda curve: -curve.points[-1].mean.value)
        if self.baseline:
            [baseline] = (curve for curve in ranked if curve.arm is self.baseline)
            pairs = [(curve, baseline) for curve in ranked if curve is not baseline]
        elif len(ranked) <= MAX_ARMS_IN_PAIRS:
            pairs = list(combinations(ranked, 2))
        else:
            pairs = [(ranked[0], curve) for curve in ranked[1:]]
        return [f"{first.arm.name} against {second.arm.name}{self._verdict(first, second)}" for first, second in pairs]

    def _verdict(self, *pair: ArmCurve) -> str:
        """Compare two arms at the largest cost that both have reached, so that the longer one has no advantage."""
        if self.metric.startswith("val/") and not pair[0].seeds[0].run.has_same_validation(pair[1].seeds[0].run):
            return ": not comparable, since their validation sets differ."
        cost = min(curve.points[-1].costs[self.axis] for curve in pair)
        steps = [curve.step_at(self.axis, cost) for curve in pair]
        if None in steps:
            return ": not comparable, since one ends before the other begins."
        first, second = (curve.values_at(step or 0) for curve, step in zip(pair, steps, strict=True))
        place = f"step {_amount(cost)}" if self.axis == "steps" else f"{_amount(cost)} {self.axis}"
        if any(step not in curve.steps for curve, step in zip(pair, steps, strict=True)):
            place += " (interpolated)"
        unit = " points" if IS_SHARE.search(self.metric) else ""
        opening = f", at {place}: {format_change(self.metric, fmean(first) - fmean(second))}{unit}"
        if min(len(first), len(second)) < 2:
            return f"{opening}, which cannot be told from noise with one seed."
        difference = difference_estimate(first, second)
        interval = f"{format_change(self.metric, difference.low)} to {format_change(self.metric, difference.high)}"
        return f"{opening} ({interval}), {'beyond' if difference.excludes_zero() else 'within'} the noise."


def compare(
    arms: Sequence[Arm], metrics: Sequence[str] = (), axes: Sequence[str] = (), baseline: str | None = None
) -> list[Comparison]:
    """Compare the arms by each metric against each axis. The list is empty if no run has logged a default metric."""
    if len(set(metrics)) > MAX_METRICS:
        raise UserError(f"A report takes up to {MAX_METRICS} metrics, not {len(set(metrics))}.")
    baseline_arm = None if baseline is None else arm_named(arms, baseline, "--baseline")
    comparisons = []
    for metric, having in read_arm_curves(arms, list(dict.fromkeys(metrics))).items():
        for axis in dict.fromkeys(axes or ["steps"]):
            curves = [curve for curve in having if curve.has(axis)]
            if not curves:
                raise UserError(f"No run with {metric} has counted its {AXES[axis].lower()}; choose another --x.")
            wanted = metric if axis == "steps" else f"{metric} against {axis}"
            left_out = [arm for arm in arms if all(curve.arm is not arm for curve in curves)]
            if baseline_arm in left_out:
                raise UserError(f"The baseline {baseline} has no {wanted}.")
            notes = [*separation_notes(arms), *(note for curve in curves for note in curve.notes())]
            if left_out:
                notes.append(f"Left out, for having no {wanted}: {', '.join(arm.name for arm in left_out)}.")
            comparisons.append(Comparison(metric, axis, curves, baseline_arm, notes))
    return comparisons


def _amount(cost: float) -> str:
    return f"{cost:,.0f}" if cost >= 100 else f"{cost:.3g}"
