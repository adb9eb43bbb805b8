"""What a figure shows, apart from how it is drawn: panels of lines, each with its band."""

from dataclasses import dataclass

from prime_megatron.runs.report.comparison import Comparison
from prime_megatron.runs.report.costs import AXES
from prime_megatron.runs.report.means import ArmCurve
from prime_megatron.runs.report.titles import IS_SHARE, counted, title_of
from prime_megatron.support.intervals import Estimate


@dataclass(frozen=True)
class Line:
    """A curve with its intervals. An estimate whose bounds are equal has no band."""

    name: str
    """Lines of one name have one colour in all panels."""
    label: str
    places: list[float]
    estimates: list[Estimate]
    is_partial: list[bool]
    """Whether each point lacks some of the arm's seeds. Such points are joined by dashes."""


@dataclass(frozen=True)
class Panel:
    """One pair of axes."""

    x_title: str
    y_title: str
    lines: list[Line]
    is_share: bool
    title: str = ""
    is_doubling: bool = False
    """Whether the places double from one to the next, as N does, and so need a logarithmic axis."""


def comparison_panel(comparison: Comparison) -> Panel:
    lines = [_arm_line(curve, comparison.axis) for curve in comparison.curves]
    return Panel(AXES[comparison.axis], title_of(comparison.metric), lines, bool(IS_SHARE.search(comparison.metric)))


def _arm_line(curve: ArmCurve, axis: str) -> Line:
    points, total = curve.points, len(curve.seeds)
    seeds = counted(total, "seed")
    if (fewest := min(point.seeds for point in points)) < total:
        seeds += f"; dashed: as few as {fewest}"
    return Line(
        curve.arm.name,
        f"{curve.arm.name} ({seeds})",
        [point.costs[axis] for point in points],
        [point.mean for point in points],
        [point.seeds < total for point in points],
    )
