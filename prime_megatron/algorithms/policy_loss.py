"""The clipped policy loss, and how token losses are averaged."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from prime_megatron.algorithms.common import masked, masked_mean, option


def row_weights(counts: Tensor, loss_agg_mode: str, width: int) -> Tensor:
    """[rows]: what each of a row's `counts` valid tokens weighs in the loss.

    Taken once over a whole update, these make the loss a plain sum, however it is split over micro-batches and ranks.
    """
    counts = counts.double()
    valid = (counts > 0).double()
    if loss_agg_mode == "token-mean":
        return valid / counts.sum().clamp(min=1)
    if loss_agg_mode == "seq-mean-token-sum":
        return valid / valid.sum().clamp(min=1)
    if loss_agg_mode == "seq-mean-token-mean":
        return valid / (valid.sum() * counts).clamp(min=1)
    if loss_agg_mode == "seq-mean-token-sum-norm":
        return valid / width
    raise ValueError(f"unknown loss_agg_mode {loss_agg_mode!r}")


def agg_loss(loss_mat: Tensor, loss_mask: Tensor, loss_agg_mode: str = "token-mean") -> Tensor:
    """Token losses as one number."""
    weights = row_weights(loss_mask.count_nonzero(-1), loss_agg_mode, loss_mask.shape[-1])
    sums = masked(loss_mat, loss_mask).sum(-1)
    return (sums * weights).sum().to(sums.dtype)


class TokenLosses(NamedTuple):
    loss: Tensor
    clipped: Tensor
    dual_clipped: Tensor
    log_ratio: Tensor


def clipped_token_losses(
    old_log_prob: Tensor, log_prob: Tensor, advantages: Tensor, config: Any, rollout_log_probs: Tensor | None
) -> TokenLosses:
    """Token by token, on tensors of any one shape."""
    clip = option(config, "clip_ratio", 0.2)
    low, high = option(config, "clip_ratio_low", clip), option(config, "clip_ratio_high", clip)
    dual_clip = option(config, "clip_ratio_c", 3.0)
    if dual_clip <= 1:
        raise ValueError(f"clip_ratio_c must exceed 1, not {dual_clip}")

    log_ratio = (log_prob - old_log_prob).clamp(-20, 20)
    ratio = log_ratio.exp()
    plain, bounded = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    clipped = bounded > plain
    loss = torch.where(clipped, bounded, plain)
    dual_clipped = (advantages < 0) & (loss > -advantages * dual_clip)
    loss = torch.where(dual_clipped, -advantages * dual_clip, loss)

    cap = option(config, "tis_imp_ratio_cap", -1)
    if cap > 0 and rollout_log_probs is not None:
        loss = loss * (old_log_prob - rollout_log_probs).exp().clamp(max=cap).detach()
    return TokenLosses(loss, clipped, dual_clipped, log_ratio)


def compute_policy_loss_vanilla(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_log_probs: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns (pg_loss, pg_clipfrac, ppo_kl, pg_clipfrac_lower)."""
    tokens = clipped_token_losses(old_log_prob, masked(log_prob, response_mask), advantages, config, rollout_log_probs)
    return (
        agg_loss(tokens.loss, response_mask, loss_agg_mode),
        masked_mean(tokens.clipped.float(), response_mask),
        masked_mean(-tokens.log_ratio, response_mask),
        masked_mean(tokens.dual_clipped.float(), response_mask),
    )


def kl_penalty(log_prob: Tensor, ref_log_prob: Tensor, kind: str) -> Tensor:
    """A per-token estimate of KL(policy || reference)."""
    delta = log_prob - ref_log_prob
    if kind == "kl":
        return delta
    if kind == "abs":
        return delta.abs()
    if kind == "mse":
        return delta.square() / 2
    if kind == "low_var_kl":
        delta = delta.clamp(-20, 20)
        return (torch.expm1(-delta) + delta).clamp(-10, 10)
    raise ValueError(f"unknown KL kind {kind!r}; use 'kl', 'abs', 'mse' or 'low_var_kl'")
