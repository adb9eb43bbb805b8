"""Credit for each turn of an exchange with an environment (GiGPO)."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from prime_megatron.credit.source import CreditSource

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.credit.batch import CreditBatch


class TurnCredit(CreditSource):
    """Gives each token of a turn the turn's return, less the mean return of its step group.

    A step group is the turns of one prompt's responses that followed the same observation. A return adds up the
    environment's rewards from that turn on, discounted by `gamma` for each turn. The response's score, times
    `outcome_weight`, is added to the reward of its last turn.
    """

    def __init__(self, gamma: float = 0.95, outcome_weight: float = 1.0) -> None:
        self.gamma, self.outcome_weight = gamma, outcome_weight

    def conflicts(self) -> Iterable[str]:
        for name, value, most in (("gamma", self.gamma, 1), ("outcome_weight", self.outcome_weight, 1000)):
            if type(value) not in (int, float) or not 0 <= value <= most:
                yield f"{name} must be a number from 0 to {most}, not {value!r:.80}"

    def advantages(self, batch: "CreditBatch") -> "Tensor":
        import torch

        from prime_megatron.algorithms.turns import compute_step_group_advantage, compute_turn_returns
        from prime_megatron.data.batch import row_mask

        turn_counts = batch.turn_ends.sum(1)
        is_turn = row_mask(turn_counts)  # [rows, most turns]
        rewards = torch.zeros(is_turn.shape).masked_scatter(is_turn, batch.turn_rewards[batch.turn_ends])
        returns = compute_turn_returns(rewards, is_turn, self.outcome_weight * batch.scores, self.gamma)[is_turn]

        step_groups = torch.tensor(number_step_groups(batch.observations, batch.n))
        assert batch.ragged.failed is not None
        advantages = compute_step_group_advantage(
            returns, step_groups, batch.ragged.failed.repeat_interleave(turn_counts)
        )
        sizes = step_groups.bincount().float()
        self.log(
            return_mean=returns.mean(),
            step_group_size=sizes.mean(),
            compared_fraction=(sizes[step_groups] > 1).float().mean(),
        )
        ends = batch.turn_ends[batch.mask].long()
        return batch.pad(advantages[ends.cumsum(0) - ends])


def number_step_groups(observations: list[list[str]], n: int) -> list[int]:
    """Return the number of each turn's step group, row after row. `n` consecutive rows share a prompt."""
    numbers: dict[tuple[int, str], int] = {}
    return [numbers.setdefault((row // n, text), len(numbers)) for row, own in enumerate(observations) for text in own]
