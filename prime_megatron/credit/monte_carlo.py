"""Monte Carlo values: a step earns the change in the accuracy with which the live policy completes the response."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from prime_megatron.credit.source import CreditSource

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.credit.batch import CreditBatch


class MonteCarlo(CreditSource):
    """Gives each token of a step the value after that step less the value before it.

    A value is the mean `acc` of so many `completions`. A response is cut at the ends of at most `max_cuts` steps.
    """

    needs_answers = True

    def __init__(self, completions: int = 9, max_cuts: int = 25) -> None:
        self.completions, self.max_cuts = completions, max_cuts

    def conflicts(self) -> Iterable[str]:
        for name, value, least in (("completions", self.completions, 1), ("max_cuts", self.max_cuts, 0)):
            if type(value) is not int or not least <= value <= 1024:
                yield f"{name} must be a whole number from {least} to 1024, not {value!r:.80}"

    def advantages(self, batch: "CreditBatch") -> "Tensor":
        import torch

        cuts = [choose_cuts(steps.ends, self.max_cuts) for steps in batch.steps]
        # A group's responses all begin with the empty prefix, so its value is estimated once.
        first_rows = range(0, len(cuts), batch.n)
        rows = [*first_rows, *(row for row, own in enumerate(cuts) for _ in own)]
        lengths = [*(0 for _ in first_rows), *(length for own in cuts for length in own)]
        values = self.policy.complete(batch, rows, lengths, self.completions).mean(1)
        of_prompts, *of_cuts = values.split([len(first_rows), *map(len, cuts)])

        advantages = []
        for row, length in enumerate(batch.ragged.lengths.tolist()):
            along = torch.cat([of_prompts[row // batch.n, None], of_cuts[row], batch.acc[row, None]])
            advantages.append(along.diff().repeat_interleave(torch.tensor([0, *cuts[row], length]).diff()))
        self.log(cuts=sum(map(len, cuts)) / len(cuts), prompt_value=of_prompts.mean())
        return batch.pad(torch.cat(advantages))


def choose_cuts(step_ends: list[int], most: int) -> list[int]:
    """Return the lengths of the prefixes that end with a step but the last: all, or `most` evenly spread ones."""
    steps = len(step_ends)
    parts = min(steps, most + 1)
    return [step_ends[part * steps // parts - 1] + 1 for part in range(1, parts)]
