"""GiGPO's advantages for turns (arXiv 2505.10978). A turn is compared with those that saw the same observation."""

import torch
from torch import Tensor

from prime_megatron.algorithms.returns import compute_return


def compute_turn_returns(rewards: Tensor, mask: Tensor, outcomes: Tensor, gamma: float) -> Tensor:
    """Return each turn's discounted sum of the rewards from it on. A row's outcome is added to its last reward.

    `rewards` and `mask` are [rows, turns], and `outcomes` is [rows].
    """
    last_turns = mask.sum(1, keepdim=True) - 1
    return compute_return(rewards.scatter_add(1, last_turns, outcomes[:, None]), mask, "sum", gamma)


def compute_step_group_advantage(returns: Tensor, step_groups: Tensor, failed: Tensor) -> Tensor:
    """Return each turn's return less the mean of its step group. All three tensors are [turns].

    `step_groups` numbers the groups from 0. A turn of a response that has `failed` counts with its group's lowest
    return, so that making the environment crash is no way to avoid its penalties.
    """

    def over_group(values: Tensor, reduce: str) -> Tensor:
        return torch.zeros_like(values).scatter_reduce(0, step_groups, values, reduce, include_self=False)[step_groups]

    # Counted from the lowest return, so that equal returns give exactly 0.
    above_lowest = (returns - over_group(returns, "amin")).masked_fill(failed, 0)
    return above_lowest - over_group(above_lowest, "mean")
