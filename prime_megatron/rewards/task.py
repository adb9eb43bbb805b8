"""What goes to a grading process, and what comes back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Status = Literal["graded", "timeout", "error", "no_ground_truth"]


@dataclass(frozen=True)
class Task:
    """One response to grade."""

    data_source: str
    response: str
    ground_truth: Any
    extra_info: Any = None
    ability: str | None = None
    truncated: bool = False
    thinking_opened: bool = False
    """Whether the response starts inside `<think>`."""

    @property
    def has_ground_truth(self) -> bool:
        truth = self.ground_truth
        return truth is not None and not (isinstance(truth, str) and not truth.strip())


@dataclass(frozen=True)
class Grade:
    score: float
    acc: float | None
    """The share of the answer that is right, in [0, 1]. None if a reward function does not say."""
    status: Status
    error: str | None = None
    """Why the grader failed. A time-out without one is the program's own."""
    answer: str | None = None
    """The answer in a normal form, for majority votes."""
    components: dict[str, float] = field(default_factory=dict)
    """The further numbers that a reward function returned."""

    def as_result(self) -> dict[str, Any]:
        """Return this grade as the dict that a reward function would return."""
        return {key: value for key, value in vars(self).items() if key != "components"} | self.components

    @classmethod
    def of(
        cls,
        acc: float,
        wrong_score: float,
        status: Status = "graded",
        *,
        error: str | None = None,
        answer: str | None = None,
    ) -> "Grade":
        """The grade whose score runs from `wrong_score` at an `acc` of 0 to exactly 1."""
        return cls(acc + (1 - acc) * wrong_score, acc, status, error, answer)


class TimeLimit(NamedTuple):
    """A new time limit, which a grading process sends before work that the usual limit does not suit."""

    seconds: float
    name: str = "its time limit"

    @classmethod
    def usual(cls, settings: Mapping[str, Any]) -> "TimeLimit":
        """Return the limit that is in force from the start of every grading."""
        key = "function_timeout_seconds" if settings["function"] else "math_timeout_seconds"
        return cls(settings[key], f"reward.{key}")
