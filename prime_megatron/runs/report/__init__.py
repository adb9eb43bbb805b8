"""Pages, figures and tables about runs. The package reads their folders only, and imports no torch."""

from collections.abc import Sequence
from pathlib import Path

from prime_megatron.errors import writing
from prime_megatron.runs.report.arms import find_arms
from prime_megatron.runs.report.comparison import compare
from prime_megatron.runs.report.folders import find_runs
from prime_megatron.runs.report.page import runs_page
from prime_megatron.support.files import replacing

__all__ = ["write_file", "write_report"]


def write_report(run_dirs: Sequence[Path], out: Path) -> None:
    """Write the page to `out`. The runs may be finished, live or crashed."""
    arms = find_arms(find_runs(run_dirs), {})
    write_file(out, runs_page(arms, compare(arms)))


def write_file(out: Path, content: bytes) -> None:
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as partial:
            partial.write_bytes(content)
