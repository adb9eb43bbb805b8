"""Gradings that fail: a few are worth a warning, and too many leave nothing to learn from."""

from collections import Counter
from collections.abc import Sequence

from prime_megatron.errors import RunError
from prime_megatron.rewards.task import Grade
from prime_megatron.support.text import printable


def check_errors(grades: Sequence[Grade]) -> None:
    _check_majority([grade for grade in grades if grade.status == "error"], grades)


def check_grades(groups: Sequence[Sequence[Grade]]) -> None:
    """Stop the run if its rewards say nothing about the responses. `groups` has the grades of each prompt."""
    grades = [grade for group in groups for grade in group if grade.status != "no_ground_truth"]
    _check_majority([grade for grade in grades if grade.error], grades)
    # Programs may be slow, even all of those for one problem.
    if len(groups) > 1 and grades and all(grade.status in ("timeout", "error") and not grade.acc for grade in grades):
        raise RunError(
            f"All {len(grades)} gradings timed out or failed, so no response can be told from another. Raise "
            "reward.test_timeout_seconds or reward.script_timeout_seconds, or lower reward.workers on a busy node."
        )


class FailureWarnings:
    """Words a warning for failed gradings, once for each kind of failure."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def warning(self, grades: Sequence[Grade]) -> str | None:
        failed = [grade for grade in grades if grade.error and _kind(grade) not in self._told]
        if not failed:
            return None
        commonest = _commonest(failed)
        self._told.add(_kind(commonest))
        count = sum(bool(grade.error) for grade in grades)
        return f"{count} of {len(grades)} gradings failed, and count as wrong. The commonest error:\n{commonest.error}"


def _check_majority(failed: Sequence[Grade], grades: Sequence[Grade]) -> None:
    attempted = sum(grade.status != "no_ground_truth" for grade in grades)
    if 2 * len(failed) > attempted:
        commonest = printable(str(_commonest(failed).error))
        raise RunError(f"{len(failed)} of {attempted} gradings failed. The commonest error:\n{commonest}")


def _kind(grade: Grade) -> str:
    """Identify an error by its place and type. Its message is left out, since it often quotes the response."""
    lines = str(grade.error).strip().splitlines() or [""]
    places = [at for at, line in enumerate(lines) if line.startswith('  File "')]
    rest = lines[places[-1] :] if places else lines
    return rest[0] * bool(places) + next((line for line in rest if not line.startswith(" ")), "").partition(":")[0]


def _commonest(failed: Sequence[Grade]) -> Grade:
    ((kind, _),) = Counter(map(_kind, failed)).most_common(1)
    return next(grade for grade in failed if _kind(grade) == kind)
