"""The tensor work of PRIME's source: from log-ratios to rewards, and the loss of its reward model."""

import torch
from torch import Tensor

from prime_megatron.algorithms import compute_implicit_rewards
from prime_megatron.algorithms.common import masked, mixed_groups
from prime_megatron.algorithms.prime import NORM_EPS, noise_share, pair_accuracy, peak_return, rm_losses
from prime_megatron.credit.models import RowLoss, Rows
from prime_megatron.data.batch import Batch, ProcessRewards
from prime_megatron.settings.reward_model import RewardModelConfig


def process_rewards(
    batch: Batch, q: Tensor, settings: RewardModelConfig, rounding_variance: float | None
) -> ProcessRewards:
    """Turn the log-ratios `q`, [tokens], into rewards, and shrink those by the share of `q` that is rounding noise."""
    metrics = {"rm/log_ratio": q.abs().mean().item()}
    if not batch.acc.isnan().any():
        metrics["rm/pair_accuracy"] = pair_accuracy(batch.row_sums(q), batch.acc, batch.n).item()
    rewards, signal_share = implicit_rewards(batch, q, settings), 1.0
    if settings.update != "none":
        rewarded = rewarded_rows(batch)
        rewards = masked(rewards, rewarded.repeat_interleave(batch.lengths))
        metrics["rm/rewarded_fraction"] = rewarded.float().mean().item()
    if rounding_variance is not None:
        metrics["rm/noise_share"] = noise_share(q, rounding_variance)
        signal_share = 1 - metrics["rm/noise_share"]
    return ProcessRewards(signal_share * rewards, metrics=metrics, signal_share=signal_share)


def rewarded_rows(batch: Batch) -> Tensor:
    """Mark the rows of the groups whose outcomes can outweigh the errors of a reward model that is still learning.

    In any other group those errors would be the whole advantage, and the whitening would give them full size.
    """
    rewarded = mixed_groups(batch.acc, batch.n).repeat_interleave(batch.n)
    return rewarded if batch.out_of_bounds is None else rewarded & ~batch.out_of_bounds


def implicit_rewards(batch: Batch, q: Tensor, settings: RewardModelConfig) -> Tensor:
    """Return β·q, [tokens]. A few groups are padded at a time, and `batch_norm` divides by the peak of them all."""
    rewards, peaks = torch.empty_like(q), []
    for part, _, tokens in batch.padded_parts():
        padded = compute_implicit_rewards(
            part.pad(q[tokens]), part.mask, settings.beta_train, "none", granularity=settings.prime_granularity
        )
        rewards[tokens] = padded[part.mask]
        peaks.append(peak_return(padded, part.mask))
    return rewards / (torch.stack(peaks).max() + NORM_EPS) if settings.prime_norm == "batch_norm" else rewards


def outcome_loss(batch: Batch, targets: tuple[Tensor, Tensor] | None, settings: RewardModelConfig) -> RowLoss:
    """Return the reward model's loss on `batch`: `dpo` against these `dpo_targets`, or without them `ce`."""
    reference = batch.ref_log_probs
    assert reference is not None

    def loss(log_probs: Tensor, rows: Rows) -> Tensor:
        q = log_probs - rows.take_tokens(reference)
        # Without their padding, so that a sum's rounding does not depend on the other rows.
        q_sums = torch.stack([row[:length].sum() for row, length in zip(q, rows.lengths, strict=True)])
        own_targets = targets and (rows.take(targets[0]), rows.take(targets[1]))
        return rm_losses(q_sums, rows.take(batch.acc), settings.beta_train, own_targets)

    return loss
