"""Which replica generates a group. Every rank keeps the same account, so all choose the same one."""

from collections import Counter
from collections.abc import Mapping


class ByLoad:
    """Places every group at once, on the replica with the fewest ungraded ones. Timing has no part in that."""

    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        self._replica_of: dict[int, int] = {}
        self._loads: Counter[int] = Counter()

    def place(self, number: int, responses: int) -> int | None:
        replica = self._replica_of[number] = min(range(self._replicas), key=self._loads.__getitem__)
        self._loads[replica] += 1
        return replica

    def update(self, graded: list[int], rooms: Mapping[int, int]) -> None:
        for number in graded:
            self._loads[self._replica_of.pop(number)] -= 1


class ByRoom:
    """Places a group only once a replica has room for it, so a fast engine gets more of them than a slow one."""

    def __init__(self) -> None:
        self._rooms: dict[int, int] = {}

    def place(self, number: int, responses: int) -> int | None:
        """Choose the replica with the most room, or None if the group has to wait."""
        replica = max(self._rooms, key=self._rooms.__getitem__, default=None)
        if replica is None or self._rooms[replica] <= 0:
            return None
        self._rooms[replica] -= responses
        return replica

    def update(self, graded: list[int], rooms: Mapping[int, int]) -> None:
        self._rooms = dict(rooms)
