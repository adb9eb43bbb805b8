"""The page about one or several runs."""

from collections.abc import Sequence
from itertools import combinations

from prime_megatron.runs.report.arms import Arm
from prime_megatron.runs.report.comparison import Comparison
from prime_megatron.runs.report.contents import describe_run
from prime_megatron.runs.report.costs import AXES
from prime_megatron.runs.report.encoding import render_page
from prime_megatron.runs.report.folders import reading
from prime_megatron.runs.report.titles import CHART_GROUPS, IS_SHARE
from prime_megatron.support.intervals import t_quantile

_BODY = "<noscript>This report needs JavaScript. It uses no network.</noscript>"


def runs_page(arms: Sequence[Arm], comparisons: Sequence[Comparison]) -> bytes:
    """Return the page. Its charts start on the first comparison's axis, and with the comparisons' metrics."""
    run_count = sum(len(arm.runs) for arm in arms)
    with reading():
        runs = [describe_run(run, run_count) | {"arm": arm.name} for arm in arms for run in arm.runs]
    evaluated = [
        run for run, data in zip((run for arm in arms for run in arm.runs), runs, strict=True) if data["held_out"]
    ]
    data = {
        "runs": runs,
        "validations_differ": not all(run.has_same_validation(other) for run, other in combinations(evaluated, 2)),
        "comparisons": [
            {"title": each.title, "table": each.table(), "differences": each.differences(), "notes": each.notes}
            for each in comparisons
        ],
        "metrics": list(dict.fromkeys(each.metric for each in comparisons)),
        "axis": comparisons[0].axis if comparisons else "steps",
        "axes": AXES,
        "chart_groups": CHART_GROUPS,
        "is_share": IS_SHARE.pattern,
        "t_by_seeds": {seeds: t_quantile(seeds - 1) for seeds in range(2, max(len(arm.runs) for arm in arms) + 1)},
    }
    return render_page("prime-megatron report", ["series.js", "charts.js", "samples.js", "page.js"], data, _BODY)
