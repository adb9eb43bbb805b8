"""`data.weights`: several sets of rows, drawn in fixed shares. A position always gives the same row."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from prime_megatron.errors import UserError


class Mix:
    def __init__(self, names: Sequence[str], rows: Sequence[range], weights: Sequence[float]) -> None:
        used = [
            (name, part, Fraction(weight)) for name, part, weight in zip(names, rows, weights, strict=True) if weight
        ]
        if empty := [name for name, part, _ in used if not part]:
            raise UserError(f"{empty[0]} has a weight in data.weights, but no rows are left of it")
        self._names = [name for name, _, _ in used]
        self._rows = [part for _, part, _ in used]
        self._shares = [weight / sum(each for _, _, each in used) for _, _, weight in used]
        self._orders: dict[int, tuple[int, np.ndarray]] = {}
        shares = (f"{name} {float(share):.1%}" for (name, _, _), share in zip(used, self._shares, strict=True))
        self.note = f"Prompts are mixed: {', '.join(shares)}."

    def check_some_are_left(self, held_out: np.ndarray) -> None:
        for name, rows in zip(self._names, self._rows, strict=True):
            if held_out[rows.start : rows.stop].all():
                raise UserError(f"{name} has a weight in data.weights, but all of its rows are also in data.val_files")

    def row(self, position: int, seed: int | None) -> int:
        """Return the row at a position of the stream. Each set goes through epochs of its own."""
        part, draw = self._turn(position)
        rows = self._rows[part]
        epoch, index = divmod(draw, len(rows))
        if seed is None:
            return rows[index]
        if part not in self._orders or self._orders[part][0] != epoch:
            self._orders[part] = epoch, np.random.RandomState([seed, part, epoch]).permutation(len(rows))
        return rows[self._orders[part][1][index]]

    def _turn(self, position: int) -> tuple[int, int]:
        """Return the set that a position draws from, and how often it has been drawn from before.

        A set's k-th draw comes at (k + ½) / its share, so any stretch of positions has nearly exact shares.
        """
        half, earlier = Fraction(1, 2), max(position - len(self._shares), 0)
        draws = [math.ceil(earlier * share - half) for share in self._shares]
        while True:
            part = min(range(len(draws)), key=lambda each: (draws[each] + half) / self._shares[each])
            if sum(draws) == position:
                return part, draws[part]
            draws[part] += 1
