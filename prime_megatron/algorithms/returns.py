"""From rewards to returns."""

import torch
from torch import Tensor

from prime_megatron.algorithms.common import masked


def compute_return(token_level_rewards: Tensor, eos_mask: Tensor, method: str = "sum", gamma: float = 1.0) -> Tensor:
    """Return, at each valid position, the discounted `sum` or the `min` of the valid rewards from there on."""
    if method == "min":
        return masked(lowest_ahead(token_level_rewards, eos_mask), eos_mask)
    if method != "sum":
        raise ValueError(f"unknown return method {method!r}; use 'sum' or 'min'")
    returns = masked(token_level_rewards, eos_mask)
    if gamma == 1:
        return masked(returns.flip(-1).cumsum(-1).flip(-1), eos_mask)
    # Each round doubles the horizon. Only positive powers of gamma appear, so nothing overflows.
    horizon = 1
    while horizon < returns.shape[-1]:
        returns = returns + gamma**horizon * torch.nn.functional.pad(returns[..., horizon:], (0, horizon))
        horizon *= 2
    return masked(returns, eos_mask)


def lowest_ahead(values: Tensor, mask: Tensor) -> Tensor:
    """Return, at each position, the minimum over the masked positions from there on, or 0 if none is left."""
    lowest = values.masked_fill(~mask.bool(), torch.inf).flip(-1).cummin(-1).values.flip(-1)
    return lowest.masked_fill(lowest == torch.inf, 0.0)
