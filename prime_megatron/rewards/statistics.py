"""What an evaluation says: accuracy, pass@k, majority vote and the mean score, with 95% confidence intervals.

The intervals are over prompts, since one prompt's responses are not independent.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rich.console import Console
from rich.table import Table
from rich.text import Text

from prime_megatron.rewards.task import Grade
from prime_megatron.support.intervals import Estimate, mean_estimate, share_estimate
from prime_megatron.support.text import printable

ALL = "all"


@dataclass(frozen=True)
class SourceSummary:
    prompts: int
    k: int
    """Responses to each prompt."""
    accuracy: Estimate | None
    """avg@k: the mean `acc`. It and the figures that follow from `acc` are None if a response has none."""
    pass_at_k: Estimate | None
    """Prompts with at least one wholly right response."""
    majority: Estimate | None
    """`acc` of each prompt's commonest answer. None if the verifier names no answers."""
    timeouts: int
    errors: int
    pass_at: dict[int, Estimate]
    """For each power of two up to `k`, and `k`."""
    score: Estimate
    """The mean score."""


def summarise(groups: Sequence[tuple[str, Sequence[Grade]]]) -> dict[str, SourceSummary]:
    """Summarise each data source, then `all`. A group is a prompt's source and grades, and needs a ground truth."""
    by_source: dict[str, list[Sequence[Grade]]] = defaultdict(list)
    for source, grades in groups:
        if any(grade.status != "no_ground_truth" for grade in grades):
            by_source[_row_name(source)].append(grades)
    if by_source:
        by_source = {**dict(sorted(by_source.items())), ALL: [group for part in by_source.values() for group in part]}
    return {source: _summarise_source(part) for source, part in by_source.items()}


def _summarise_source(groups: Sequence[Sequence[Grade]]) -> SourceSummary:
    grades = [grade for group in groups for grade in group]
    k = max(map(len, groups))
    sizes = sorted({k, *(1 << power for power in range(k.bit_length()))})
    accs = [[grade.acc for grade in group if grade.acc is not None] for group in groups]
    has_accuracy = all(grade.acc is not None for grade in grades)
    has_answers = has_accuracy and any(grade.answer is not None for grade in grades)
    return SourceSummary(
        prompts=len(groups),
        k=k,
        accuracy=share_estimate(list(map(fmean, accs))) if has_accuracy else None,
        pass_at_k=share_estimate([float(1 in group) for group in accs]) if has_accuracy else None,
        majority=share_estimate(list(map(_majority, groups, accs))) if has_answers else None,
        timeouts=sum(grade.status == "timeout" for grade in grades),
        errors=sum(grade.status == "error" for grade in grades),
        pass_at={size: share_estimate([pass_at_size(group, size) for group in accs]) for size in sizes if has_accuracy},
        score=mean_estimate([fmean(grade.score for grade in group) for group in groups]),
    )


def pass_at_size(accs: Sequence[float], size: int) -> float:
    """The chance that so many of these responses, drawn without replacement, hold a right one: an unbiased estimate."""
    size = min(size, len(accs))
    return 1 - math.comb(sum(acc < 1 for acc in accs), size) / math.comb(len(accs), size)


def _majority(group: Sequence[Grade], accs: Sequence[float]) -> float:
    """Return the accuracy of the commonest answer. Responses without one do not vote, and a tie gives the mean."""
    votes: dict[str, list[float]] = defaultdict(list)
    for grade, acc in zip(group, accs, strict=True):
        if grade.answer is not None:
            votes[grade.answer].append(acc)
    if not votes:
        return fmean(accs)
    most = max(map(len, votes.values()))
    return fmean(fmean(voters) for voters in votes.values() if len(voters) == most)


def print_summary(summary: Mapping[str, SourceSummary], skipped: Mapping[str, int] | None = None) -> None:
    """Print the table of an evaluation. `skipped` counts each source's prompts that are in none of its figures."""
    if not summary:
        print("No prompt had a ground truth, so there is nothing to score.")
        return
    skipped = {_row_name(source): count for source, count in (skipped or {}).items()}
    sources = sorted({*summary, *skipped} - {ALL})
    shown = [*sources, ALL] if len(sources) > 1 else sources
    console = Console(highlight=False)
    console.print(_table(summary, shown, skipped | {ALL: sum(skipped.values())}))
    for source in shown:
        if source in summary and len(pass_at := summary[source].pass_at) > 2:
            figures = (f"pass@{size} {100 * each.value:.1f}" for size, each in pass_at.items())
            print(printable(f"{source}: ") + "  ".join(figures))
    if summary[ALL].accuracy is None:
        print("Accuracy, pass@k and majority vote need reward.function to return `acc` beside its score.")
    if summary[ALL].timeouts or summary[ALL].errors:
        console.print(f"{summary[ALL].timeouts} gradings timed out and {summary[ALL].errors} failed.")


def _table(summary: Mapping[str, SourceSummary], sources: list[str], skipped: Mapping[str, int]) -> Table:
    k = summary[ALL].k
    columns: dict[str, Callable[[SourceSummary], str]] = {}
    if any(row.accuracy for row in summary.values()):
        columns[f"avg@{k}"] = lambda row: _percent(row.accuracy)
        columns[f"pass@{k}"] = lambda row: _percent(row.pass_at_k)
        columns[f"majority@{k}"] = lambda row: _percent(row.majority)
    units = "Percent" if summary[ALL].accuracy else "Percent, and the mean score" if columns else "The mean score"
    if not summary[ALL].accuracy:
        columns["score"] = lambda row: _plain(row.score)
    table = Table(box=None, caption=f"{units}, with 95% confidence intervals over prompts.", caption_justify="left")
    table.add_column("source", overflow="fold")
    for heading in ("prompts", *columns):
        table.add_column(heading, justify="right", no_wrap=True)
    for source in sources:
        row = summary.get(source)
        count = row.prompts if row else 0
        prompts = f"{count} of {count + skipped[source]}" if skipped.get(source) else str(count)
        table.add_row(Text(printable(source)), prompts, *(cell(row) if row else "-" for cell in columns.values()))
    return table


def _row_name(source: str) -> str:
    return f"{ALL} (source)" if source == ALL else source


def _plain(estimate: Estimate) -> str:
    interval = f" ({estimate.low:.4g} to {estimate.high:.4g})" if estimate.low < estimate.high else ""
    return f"{estimate.value:.4g}{interval}"


def _percent(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    return f"{100 * estimate.value:.1f} ({100 * estimate.low:.1f}-{100 * estimate.high:.1f})"
