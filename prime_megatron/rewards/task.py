"""What goes to a grading process, and what comes back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Status = Literal["graded", "timeout", "error", "no_ground_truth"]

# A JSON object with a string key. A set such as {1, 2} is a math answer.
_JSON_OBJECT = re.compile(r'\s*\{\s*"')


@dataclass(frozen=True)
class Task:
    """One response to grade."""

    data_source: str
    response: str
    ground_truth: Any
    extra_info: Any = None
    ability: str | None = None
    truncated: bool = False

    @property
    def has_ground_truth(self) -> bool:
        truth = self.ground_truth
        return truth is not None and not (isinstance(truth, str) and not truth.strip())

    @property
    def is_code(self) -> bool:
        """Whether the ground truth is tests to run. The name of the data source plays no part."""
        truth = self.ground_truth
        holds_tests = isinstance(truth, Mapping) or (isinstance(truth, str) and bool(_JSON_OBJECT.match(truth)))
        return holds_tests or self.ability == "code"


@dataclass(frozen=True)
class Grade:
    score: float
    acc: float
    """In [0, 1]."""
    status: Status
    error: str | None = None
    answer: str | None = None
    """The answer in a normal form, for majority votes."""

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
