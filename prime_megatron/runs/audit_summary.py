"""What `audit` has found: its figures, their standard error, and the verdict that follows from them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import variance
from typing import Any, Literal

DECISIVE_ERRORS = 2
"""A difference of so many standard errors decides the verdict."""
PLANNED_ERRORS = 3
"""A larger sample is sized for so many, which gives it five chances in six to decide."""
MOST_TIMES = 100
ROUNDING = 1e-4
"""Alignments that differ by less than this are the same."""


@dataclass(frozen=True)
class AuditSummary:
    """An alignment is the cosine with the reference, which is the gradient of the accuracy on other responses."""

    alignment: float
    """The mean alignment of one step's gradient."""
    outcome_alignment: float
    """The same for RLOO's advantages of the outcome alone, on the same responses."""
    alignment_error: float
    """The standard error of the difference between those two."""
    summed_alignment: float
    """The alignment of the steps' summed directions. In it noise cancels, and bias stays."""
    outcome_summed_alignment: float
    reference_agreement: float
    """The cosine between the reference's two halves."""
    steps: int
    warmup_steps: int
    responses: int
    """Those of the measured steps."""
    reference_responses: int

    @property
    def difference(self) -> float:
        return self.alignment - self.outcome_alignment

    @property
    def verdict(self) -> Literal["helps", "hurts", "undecided"]:
        if abs(self.difference) <= max(DECISIVE_ERRORS * self.alignment_error, ROUNDING):
            return "undecided"
        return "helps" if self.difference > 0 else "hurts"

    @property
    def shows_bias(self) -> bool:
        """Whether single steps are better aligned than the outcome's, and yet their sum is worse."""
        return self.difference > ROUNDING and self.summed_alignment < self.outcome_summed_alignment

    @property
    def times_needed(self) -> int | None:
        """By how much both sample sizes must grow to decide a difference of this size. None: beyond all reason."""
        if abs(self.difference) <= ROUNDING:
            return None
        times = math.ceil((PLANNED_ERRORS * self.alignment_error / self.difference) ** 2)
        return times if times <= MOST_TIMES else None

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"verdict": self.verdict, "shows_bias": self.shows_bias, "sentence": self.sentence()}

    def table(self) -> Iterator[str]:
        yield f"{'Alignment with the reference':<30}{'one step':>10}{f'sum of {self.steps:,}':>16}"
        yield f"  {'this credit':<28}{self.alignment:>10.3f}{self.summed_alignment:>16.3f}"
        yield f"  {'the outcome alone':<28}{self.outcome_alignment:>10.3f}{self.outcome_summed_alignment:>16.3f}"
        yield f"  {'difference':<28}{self.difference:>+10.3f} ± {self.alignment_error:.3f}"
        agreement = f"its halves agree by {self.reference_agreement:.2f}"
        yield f"The reference has {self.reference_responses:,} responses, and {agreement}."
        if self.shows_bias:
            yield "Warning: its steps add up to a worse direction than the outcome's, which is a sign of bias."

    def sentence(self) -> str:
        figures = f"an alignment of {self.alignment:.3f}, against {self.outcome_alignment:.3f} for the outcome alone"
        if self.verdict == "helps" and self.shows_bias:
            return f"This credit helps in a single step, with {figures}, but it is biased, and may fail in training."
        if self.verdict != "undecided":
            return f"This credit {self.verdict}: a step's gradient has {figures}."
        start = "The effect of this credit cannot be told at this sample size"
        total, times = self.responses + self.reference_responses, self.times_needed
        if times is None:
            return f"{start}, and so small a difference would take over {(MOST_TIMES - 1) * total:,} more responses."
        return (
            f"{start}; that would take about {(times - 1) * total:,} more responses "
            f"(audit.steps={times * self.steps} audit.reference_responses={times * self.reference_responses})."
        )


def difference_error(step_differences: Sequence[float], batch_shares: Sequence[float], batches: int) -> float:
    """Return the standard error of the mean of `step_differences`, from the steps' noise and the reference's.

    The reference sums so many `batches`. Each of `batch_shares` is what one further batch would add to that mean.
    """
    return math.sqrt(variance(step_differences) / len(step_differences) + batches * variance(batch_shares))
