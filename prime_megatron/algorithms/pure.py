"""PURE: min-form credit over a response's steps, and a per-token baseline."""

import torch
from torch import Tensor

from prime_megatron.algorithms import common
from prime_megatron.algorithms.common import by_group, masked
from prime_megatron.algorithms.returns import compute_return


def min_form_weights(scores: Tensor, reward_mask: Tensor, temperature: float) -> Tensor:
    """softmax(-score / T) over a row's steps. At T = 0 the worst step takes it all, the earliest on a tie."""
    if temperature < 0:
        raise ValueError(f"the min-form temperature cannot be negative: {temperature}")
    steps = reward_mask.bool()
    if temperature == 0:
        worst = scores.masked_fill(~steps, torch.inf).argmin(-1, keepdim=True)
        return masked(torch.zeros_like(scores).scatter(-1, worst, 1.0), steps)
    return masked((-scores / temperature).masked_fill(~steps, torch.finfo(scores.dtype).min).softmax(-1), steps)


def compute_step_scores(logits: Tensor, reward_mask: Tensor, temperature: float | None = None) -> Tensor:
    """P(correct) - P(wrong) at step ends, from [rows, tokens, 2] logits; min-form weighted at a temperature."""
    probabilities = logits.float().softmax(-1)
    scores = masked(probabilities[..., 1] - probabilities[..., 0], reward_mask)
    return scores if temperature is None else scores * min_form_weights(scores, reward_mask, temperature)


def subtract_token_baseline(returns: Tensor, response_mask: Tensor, n: int, max_response_length: int) -> Tensor:
    """Subtract the mean return per token of a group's other rows. A baseline per step would reward fewer steps."""
    totals = by_group(masked(returns, response_mask).sum(-1), n)
    baselines = (totals.sum(1, keepdim=True) - totals) / ((n - 1) * max_response_length)
    return masked(returns - baselines.reshape(-1, 1), response_mask)


def compute_pure_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    n: int,
    max_response_length: int,
    whiten: bool = True,
    *,
    separator_mask: Tensor | None = None,
    process_returns: Tensor | None = None,
) -> Tensor:
    """Advantages from summed rewards. Tokens in `separator_mask` get 0, and take no part in the whitening.

    `process_returns` are added to the rewards' own, for step scores whose return is discounted or a minimum.
    """
    returns = compute_return(token_level_rewards, response_mask)
    if process_returns is not None:
        returns = returns + process_returns
    advantages = subtract_token_baseline(returns, response_mask, n, max_response_length)
    credited = response_mask.bool()
    if separator_mask is not None:
        credited = credited & (~separator_mask.bool() | common.last_token_mask(response_mask))
    return common.whiten(advantages, credited) if whiten else masked(advantages, credited)
