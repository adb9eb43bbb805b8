"""The user's function that scores each step of a solution, in place of a PRM."""

import math
from collections.abc import Sequence
from typing import Any

from prime_megatron.errors import UserError
from prime_megatron.settings.hooks import load_hook


def is_blank(steps: Sequence[str]) -> bool:
    """Return whether a response has no text. Such a one scores -1, whatever a PRM or a function would make of it."""
    return not "".join(steps).strip()


class StepFunction:
    """Calls `reward_model.function`, and checks that it gives each step a score in [-1, 1]."""

    def __init__(self, reference: str) -> None:
        self._function = load_hook("reward_model.function", reference)

    def __call__(self, question: str, steps: Sequence[str], ground_truth: Any, extra_info: Any) -> list[float]:
        if is_blank(steps):
            return [-1.0] * len(steps)
        given = {"question": question, "steps": list(steps), "ground_truth": ground_truth, "extra_info": extra_info}
        result = self._function(given)
        try:
            scores = [float(score) for score in result]
        except (TypeError, ValueError):
            scores = [math.nan]
        if len(scores) != len(steps) or not all(-1 <= score <= 1 for score in scores):
            raise UserError(
                f"{self._function.label} must return a finite score in [-1, 1] for each of the {len(steps)} steps, "
                f"and gave {result!r:.200}"
            )
        return scores
