"""PRIME: implicit process rewards, the reward model's losses, and RLOO. `q` is log φ - log reference, per token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.algorithms import common
from prime_megatron.algorithms.common import by_group, last_token_mask, masked, option
from prime_megatron.algorithms.returns import compute_return

NORM_EPS = 1e-6


def compute_implicit_rewards(
    q: Tensor, response_mask: Tensor, beta: float, norm: str = "batch_norm", *, granularity: str = "token"
) -> Tensor:
    """Return PRIME's rewards: β·q on every token but the last (`token`), or β·Σq on the last (`whole`)."""
    if norm not in ("batch_norm", "none") or granularity not in ("token", "whole"):
        raise ValueError(f"norm is 'batch_norm' or 'none', granularity 'token' or 'whole'; got {norm}, {granularity}")
    rewards, last = beta * masked(q, response_mask), last_token_mask(response_mask)
    rewards = masked(rewards, ~last) if granularity == "token" else masked(rewards.sum(-1, keepdim=True), last)
    return rewards / (peak_return(rewards, response_mask) + NORM_EPS) if norm == "batch_norm" else rewards


def peak_return(rewards: Tensor, response_mask: Tensor) -> Tensor:
    return compute_return(rewards, response_mask).abs().max()


def noise_share(q: Tensor, rounding_variance: float) -> float:
    """The share of the variance of `q`, [tokens], that the rounding of two forward passes accounts for."""
    variance = q.var(correction=0).item()
    return rounding_variance / variance if variance > rounding_variance else 1.0


def dpo_targets(q_sums: Tensor, acc: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Return, for each row, whether it is pushed up (+1) or down (-1), and the mean Q that it is compared with."""
    q_sums, acc = by_group(q_sums.detach(), n), by_group(acc.float(), n)
    mixed = (acc != acc[:, :1]).any(1, keepdim=True)
    # In float64, and with a margin, so that an accuracy equal to the mean is not above it by rounding.
    up = torch.where(mixed, acc > acc.double().mean(1, keepdim=True) + 1e-7, acc > 0)
    own, other = acc[:, :, None], acc[:, None, :]
    rivals = torch.where(up[:, :, None], other < own, other > own)
    baselines = masked(q_sums[:, None, :], rivals).sum(-1) / rivals.sum(-1).clamp(min=1)
    return torch.where(up, 1.0, -1.0).flatten(), baselines.flatten()


def compute_rm_loss(
    q: Tensor,
    acc: Tensor,
    response_mask: Tensor,
    beta: float,
    n: int,
    loss_type: str = "ce",
    *,
    baseline_q: Tensor | None = None,
    targets: tuple[Tensor, Tensor] | None = None,
    total_rows: int | None = None,
) -> Tensor:
    """The reward model's loss, a mean over responses. `dpo` compares with `baseline_q`, or else with `q` itself.

    For a micro-batch's share of an update, pass the update's `total_rows`, and these rows' `dpo_targets`.
    """
    q_sums = masked(q, response_mask).sum(-1)
    if loss_type not in ("ce", "dpo"):
        raise ValueError(f"unknown loss_type {loss_type!r}; use 'ce' or 'dpo'")
    if loss_type == "dpo" and not targets:
        targets = dpo_targets(q_sums if baseline_q is None else masked(baseline_q, response_mask).sum(-1), acc, n)
    losses = rm_losses(q_sums, acc, beta, targets if loss_type == "dpo" else None)
    return losses.sum() / (total_rows or len(losses))


def rm_losses(q_sums: Tensor, acc: Tensor, beta: float, targets: tuple[Tensor, Tensor] | None) -> Tensor:
    """Return each response's loss: `dpo` against its `dpo_targets`, or without those `ce` against `acc`."""
    if targets is None:
        return F.binary_cross_entropy_with_logits(beta * q_sums, acc.to(q_sums.dtype), reduction="none")
    signs, baselines = targets
    return -F.logsigmoid(signs * beta * (q_sums - baselines))


def pair_accuracy(q_sums: Tensor, acc: Tensor, n: int) -> Tensor:
    """How often Q orders two responses of a group as their accuracies do, weighted by the accuracies' distance."""
    first, second = torch.triu_indices(n, n, 1)
    q_sums, acc = by_group(q_sums, n), by_group(acc.float(), n)
    gaps = acc[:, first] - acc[:, second]
    agree = (q_sums[:, first] > q_sums[:, second]) == (gaps > 0)
    totals = gaps.abs().sum(1)
    return torch.where(totals > 0, (gaps.abs() * agree).sum(1) / totals, 0.5).mean()


def leave_one_out(rewards: Tensor, positions: Tensor, n: int) -> Tensor:
    """Subtract from one source's rewards, on its positions, a baseline from the group's mean rewards."""
    # In float64: a group of equal outcomes must give 0, not rounding noise for the whitening to blow up.
    rewards = masked(rewards.double(), positions)
    means = by_group(rewards.sum(-1) / positions.count_nonzero(-1).clamp(min=1), n)
    totals = means.sum(1).repeat_interleave(n)[:, None]
    return masked((rewards * n - totals) / (n - 1), positions).float()


def compute_rloo_advantage(
    rm_scores: Tensor | None, scores: Tensor, n: int, config: Any, response_mask: Tensor, *, whiten: bool = True
) -> tuple[Tensor, Tensor]:
    """(advantages, returns) from process rewards (None: plain RLOO) and one outcome score a row.

    `config` gives `reward_dpo_coef`, `reward_gt_coef` and `prime_granularity`.
    """
    last = last_token_mask(response_mask)
    rewards = option(config, "reward_gt_coef", 5.0) * leave_one_out(scores[:, None], last, n)
    if rm_scores is not None:
        positions = last if option(config, "prime_granularity", "token") == "whole" else response_mask
        rewards = rewards + option(config, "reward_dpo_coef", 5.0) * leave_one_out(rm_scores, positions, n)
    returns = compute_return(rewards, response_mask)
    return common.whiten(returns, response_mask) if whiten else returns, returns
