"""Which groups a step works on, and when it can end. This sees verdicts and ages only, never tokens.

The window is the shortest run of groups that could still fill this step and each further one that a group may stay
for. A step trains on the oldest groups in it that have passed the filter. It ends only when the rest fit the coming
steps, so a group at the staleness bound is waited for and never dropped. Without staleness, the step takes the whole
window.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable

from prime_megatron.rollout.groups import Group


class Window:
    """A step's groups, numbered from 0 as they are added. Every question about them costs a few bisections.

    A step trains on `groups_per_step`, and makes do with fewer once `max_groups` are graded. A group that starts now
    may stay for `max_staleness` further steps.
    """

    def __init__(self, groups_per_step: int, max_groups: int, max_staleness: int = 0) -> None:
        self.groups_per_step, self.max_groups, self.max_staleness = groups_per_step, max_groups, max_staleness
        self._max_candidates = (1 + max_staleness) * groups_per_step
        self._max_size = max_groups + max_staleness * groups_per_step
        self._steps_left: list[int] = []
        # Ascending numbers. A candidate is a group that has passed the filter, or is not graded yet.
        self._candidates: list[int] = []
        self._passed: list[int] = []
        self._candidates_by_steps_left: Counter[int] = Counter()
        self._passed_by_steps_left: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._steps_left)

    def add(self, steps_left: int) -> int:
        """Add an ungraded group that may stay for so many further steps, and return its number."""
        number = len(self)
        self._candidates.append(number)
        self._steps_left.append(steps_left)
        self._candidates_by_steps_left[steps_left] += 1
        return number

    def add_groups(self, groups: Iterable[Group], version: int) -> None:
        """Add groups with the verdicts that they have, and the ages that they have under this version of the policy."""
        for group in groups:
            number = self.add(self.max_staleness - group.age(version))
            if group.verdict:
                self.settle(number, group.verdict == "passed")

    def settle(self, number: int, passed: bool) -> None:
        """Record whether a group has passed the filter."""
        if passed:
            insort(self._passed, number)
            self._passed_by_steps_left[self._steps_left[number]] += 1
        else:
            del self._candidates[bisect_left(self._candidates, number)]
            self._candidates_by_steps_left[self._steps_left[number]] -= 1

    @property
    def needed(self) -> int:
        """The window's size, as far as it is known. It grows with each group that fails the filter."""
        missing = self._max_candidates - len(self._candidates)
        if missing > 0:
            return min(len(self) + missing, self._max_size)
        return self._candidates[self._max_candidates - 1] + 1

    @property
    def most_needed(self) -> int:
        """The largest size that the window can still reach, if every ungraded group fails."""
        if len(self._passed) < self._max_candidates:
            return self._max_size
        return self._passed[self._max_candidates - 1] + 1

    @property
    def has_work(self) -> bool:
        """Whether a group in the window is still to be drawn or graded."""
        needed = self.needed
        return len(self) < needed or bisect_left(self._candidates, needed) > bisect_left(self._passed, needed)

    @property
    def ready(self) -> bool:
        """Whether the step has its groups, and those that it leaves can all be trained on in time."""
        per_step, size = self.groups_per_step, min(self.needed, len(self))
        candidates, passed = bisect_left(self._candidates, size), bisect_left(self._passed, size)
        if passed < per_step and passed + size - candidates < self.max_groups:
            return False
        # Only the youngest groups can lie beyond the window, so the counts hold for all others.
        expiring = expiring_and_passed = 0
        for steps in range(self.max_staleness):
            expiring += self._candidates_by_steps_left[steps]
            expiring_and_passed += self._passed_by_steps_left[steps]
            if expiring - min(expiring_and_passed, per_step) > steps * per_step:
                return False
        return candidates - min(passed, per_step) <= self.max_staleness * per_step

    def taken(self) -> list[int]:
        """Return the numbers of the groups that the step uses up: those that failed, and the oldest that passed."""
        size = min(self.needed, len(self))
        passed = sorted(self._passed[: bisect_left(self._passed, size)], key=self._steps_left.__getitem__)
        return sorted({*range(size)} - {*self._candidates} | {*passed[: self.groups_per_step]})
