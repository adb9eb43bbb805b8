"""The policy losses, each a function of whole padded rows, and how token losses are averaged."""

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


def agg_loss(
    loss_mat: Tensor, loss_mask: Tensor, loss_agg_mode: str = "token-mean", *, weights: Tensor | None = None
) -> Tensor:
    """Average token losses. For a micro-batch's share of an update, pass each token's `row_weights` as `weights`."""
    if weights is not None:
        return masked(loss_mat * weights, loss_mask).sum()
    weights = row_weights(loss_mask.count_nonzero(-1), loss_agg_mode, loss_mask.shape[-1])
    sums = masked(loss_mat, loss_mask).sum(-1)
    return (sums * weights).sum().to(sums.dtype)


class TokenLosses(NamedTuple):
    loss: Tensor
    clipped: Tensor
    dual_clipped: Tensor


def vanilla(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, config: Any) -> TokenLosses:
    """PPO's clipped loss, with a second clip where the advantage is negative."""
    if (dual_clip := option(config, "clip_ratio_c", 3.0)) <= 1:
        raise ValueError(f"clip_ratio_c must exceed 1, not {dual_clip}")
    loss, clipped = _clip(_log_ratio(log_probs, old_log_probs).exp(), advantages, config)
    dual_clipped = (advantages < 0) & (loss > -advantages * dual_clip)
    return TokenLosses(torch.where(dual_clipped, -advantages * dual_clip, loss), clipped, dual_clipped)


def gspo(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, config: Any) -> TokenLosses:
    """GSPO's loss. Each token takes the value of its response's mean ratio, and keeps its own gradient."""
    mean = masked(log_probs - old_log_probs, mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)
    loss, clipped = _clip((log_probs - log_probs.detach() + mean.detach()).clamp(max=10).exp(), advantages, config)
    return TokenLosses(loss, clipped, torch.zeros_like(clipped))


def cispo(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, config: Any) -> TokenLosses:
    """CISPO's loss. It caps a token's weight in place of clipping it, so that no token loses its gradient."""
    ratio, cap = _log_ratio(log_probs, old_log_probs).detach().exp(), option(config, "cispo_ratio_cap", 5.0)
    return TokenLosses(-ratio.clamp(max=cap) * advantages * log_probs, ratio > cap, torch.zeros_like(ratio > cap))


LOSSES = {"vanilla": vanilla, "gspo": gspo, "cispo": cispo}


def importance_weights(old_log_probs: Tensor, rollout_log_probs: Tensor, cap: float | Tensor) -> Tensor:
    """Return the trainer's probability over the engine's, capped and without a gradient."""
    return (old_log_probs - rollout_log_probs).exp().clamp(max=cap).detach()


def _log_ratio(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    return (log_probs - old_log_probs).clamp(-20, 20)


def _clip(ratio: Tensor, advantages: Tensor, config: Any) -> tuple[Tensor, Tensor]:
    clip = option(config, "clip_ratio", 0.2)
    low, high = option(config, "clip_ratio_low", clip), option(config, "clip_ratio_high", clip)
    plain, bounded = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    clipped = bounded > plain
    return torch.where(clipped, bounded, plain), clipped


def compute_policy_loss_vanilla(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_log_probs: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Compute PPO's clipped loss, as verl does. Returns (pg_loss, pg_clipfrac, ppo_kl, pg_clipfrac_lower)."""
    log_prob = masked(log_prob, response_mask)
    loss, clipped, dual_clipped = vanilla(log_prob, old_log_prob, advantages, response_mask, config)
    if (cap := option(config, "tis_imp_ratio_cap", -1)) > 0 and rollout_log_probs is not None:
        loss = loss * importance_weights(old_log_prob, rollout_log_probs, cap)
    return (
        agg_loss(loss, response_mask, loss_agg_mode),
        masked_mean(clipped.float(), response_mask),
        masked_mean(-_log_ratio(log_prob, old_log_prob), response_mask),
        masked_mean(dual_clipped.float(), response_mask),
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
