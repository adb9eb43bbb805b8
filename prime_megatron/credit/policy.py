"""The policy as a source of credit sees it: a language model that can also generate."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from prime_megatron.credit.models import LanguageModel
from prime_megatron.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.credit.batch import CreditBatch
    from prime_megatron.data.batch import Batch

Complete = Callable[["Batch", list[int], list[int], int], "Tensor"]
"""From a batch, rows, lengths short of those rows' own, and a number n, to the `acc` of completions, [rows, n]."""


class LivePolicy(LanguageModel):
    """The policy with the weights that it has now."""

    def __init__(self, complete: Complete) -> None:
        super().__init__()
        self._complete = complete

    def complete(
        self, batch: "CreditBatch", rows: "Sequence[int] | Tensor", lengths: "Sequence[int] | Tensor", n: int
    ) -> "Tensor":
        """Generate and grade `n` completions of the first `lengths[i]` tokens of row `rows[i]`.

        Returns their `acc`, [len(rows), n]. A whole response has nothing to complete, and gives its own. Each call
        sends the weights to the engines, so ask for all of a step's completions at once.
        """
        batch.require_no_update()
        numbers, cuts, whole = (
            _whole_numbers("rows", rows),
            _whole_numbers("lengths", lengths),
            batch.ragged.lengths.tolist(),
        )
        if type(n) is not int or n < 1:
            raise UserError(f"complete: n must be a whole number of at least 1, not {n!r:.80}")
        if len(numbers) != len(cuts):
            raise UserError(f"complete: there are {len(numbers)} rows and {len(cuts)} lengths")
        for row, length in zip(numbers, cuts, strict=True):
            if not 0 <= row < len(whole):
                raise UserError(f"complete: there is no row {row} in a batch of {len(whole)}")
            if not 0 <= length <= whole[row]:
                raise UserError(f"complete: row {row} has {whole[row]} tokens, so it has no prefix of {length}")
        acc = batch.acc[numbers, None].repeat(1, n)
        if short := [at for at, row in enumerate(numbers) if cuts[at] < whole[row]]:
            acc[short] = self._complete(batch.ragged, [numbers[at] for at in short], [cuts[at] for at in short], n)
        if acc.isnan().any():
            raise UserError('the grade of a completion has no `acc`. Return {"score": ..., "acc": ...}')
        return acc


def _whole_numbers(name: str, values: "Sequence[int] | Tensor") -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise UserError(f"complete: {name} must be a list or a 1-D tensor of whole numbers") from None
