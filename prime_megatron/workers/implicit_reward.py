"""PRIME's reward model φ, whose log-ratio q to the reference is the process reward."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from prime_megatron.algorithms import compute_implicit_rewards, compute_rm_loss
from prime_megatron.algorithms.common import masked, mixed_groups
from prime_megatron.algorithms.prime import NORM_EPS, dpo_targets, noise_share, pair_accuracy, peak_return
from prime_megatron.backend.learner import Learner
from prime_megatron.backend.model import NextTokens
from prime_megatron.backend.packing import Pack
from prime_megatron.data.batch import Batch, ProcessRewards
from prime_megatron.kernels.transfer import to_device
from prime_megatron.settings.reward_model import RewardModelConfig
from prime_megatron.workers.language import LanguageWorker, Lora, Metrics, Scoring, mean_over_updates, sequences_of


class ImplicitRewardWorker(LanguageWorker):
    def __init__(
        self,
        folder: Path,
        scoring: Scoring,
        config: RewardModelConfig,
        reference: LanguageWorker,
        lora: Lora | None = None,
        rounding_variance: Callable[[Batch], float] | None = None,
    ) -> None:
        """`rounding_variance` estimates the noise in a batch's q. It is None where that is too small to matter."""
        super().__init__("reward_model", folder, scoring, None if config.update == "none" else config, lora)
        self._config, self._reference, self._rounding_variance = config, reference, rounding_variance

    def process_rewards(self, batch: Batch, lr: float) -> ProcessRewards:
        """Also updates φ, before or after it has scored."""
        when = self._config.update
        rounding = self._rounding_variance(batch) if self._rounding_variance else None
        if self._reference.name != "reference":  # not the one whose log-probs the batch has for the KL term
            batch = replace(batch, ref_log_probs=self._reference.log_probs(batch))
        metrics = self.update(batch, lr) if when == "before" else {}
        q = self.log_ratios(batch)
        if when in ("after", "reverse"):
            metrics = self.update(batch, lr, q_before=q if when == "reverse" else None)
        if not batch.acc.isnan().any():
            metrics["rm/pair_accuracy"] = pair_accuracy(batch.row_sums(q), batch.acc, batch.n).item()
        metrics["rm/log_ratio"] = q.abs().mean().item()
        rewards, signal_share = implicit_rewards(batch, q, self._config), 1.0
        if when != "none":
            rewarded = rewarded_rows(batch)
            rewards = masked(rewards, rewarded.repeat_interleave(batch.lengths))
            metrics["rm/rewarded_fraction"] = rewarded.float().mean().item()
        if rounding is not None:
            metrics["rm/noise_share"] = noise_share(q, rounding)
            signal_share = 1 - metrics["rm/noise_share"]
        return ProcessRewards(signal_share * rewards, metrics=metrics, signal_share=signal_share)

    def log_ratios(self, batch: Batch) -> Tensor:
        """q, [tokens]."""
        assert batch.ref_log_probs is not None
        return self.log_probs(batch) - batch.ref_log_probs

    def update(self, batch: Batch, lr: float, q_before: Tensor | None = None) -> Metrics:
        """The `dpo` loss compares with `q_before`, or else with the model as it is before each update."""
        assert self.learner
        updates = []
        for part, _, tokens in list(batch.parts(self._config.prompts_per_update)) * self._config.epochs:
            targets = None
            if self._config.loss_type == "dpo":
                q = self.log_ratios(part) if q_before is None else q_before[tokens]
                targets = dpo_targets(part.row_sums(q), part.acc, part.n)
            with self.offloader.phase("reward_update", "reward_model"):
                updates.append(self._update(self.learner, part, targets, lr))
        return mean_over_updates("rm", updates) | {"rm/lr": lr}

    def _update(self, learner: Learner, batch: Batch, dpo: tuple[Tensor, Tensor] | None, lr: float) -> Metrics:
        reference, config = batch.ref_log_probs, self._config
        assert reference is not None

        def objective(q_sums: Tensor, rows: list[int] | slice) -> Tensor:
            q, device = q_sums[:, None], q_sums.device  # each row as one token, since only its sum counts
            targets = dpo and (to_device(dpo[0][rows], device), to_device(dpo[1][rows], device))
            given = (
                q,
                to_device(batch.acc[rows], device),
                torch.ones_like(q),
                config.beta_train,
                batch.n,
                config.loss_type,
            )
            return compute_rm_loss(*given, targets=targets, total_rows=len(batch.lengths))

        def pack_loss(outputs: Tensor, pack: Pack) -> Tensor:
            q = outputs[:, 0] - to_device(reference[pack.slots], outputs.device)
            q_sums = torch.stack([row.sum() for row in q.split(pack.read_counts)]) if pack.rows else q
            return objective(q_sums, pack.rows)

        wanted = NextTokens(batch.tokens, self.scoring.temperature)
        outputs = learner.backward(sequences_of(batch), self.scoring.budget, wanted, pack_loss)
        loss = objective(batch.row_sums(outputs[:, 0] - reference), slice(None)).item()
        return {"loss": loss, "grad_norm": learner.step(loss, lr)}


def rewarded_rows(batch: Batch) -> Tensor:
    """[rows]: true in the groups whose outcomes can outweigh the errors of a reward model that is still learning.

    In any other group those errors would be the whole advantage, and the whitening would give them full size.
    """
    rewarded = mixed_groups(batch.acc, batch.n).repeat_interleave(batch.n)
    return rewarded if batch.out_of_bounds is None else rewarded & ~batch.out_of_bounds


def implicit_rewards(batch: Batch, q: Tensor, config: RewardModelConfig) -> Tensor:
    """[tokens]. A few groups are padded at a time, and `batch_norm` divides by the peak of them all."""
    rewards, peaks = torch.empty_like(q), []
    for part, _, tokens in batch.padded_parts():
        padded = compute_implicit_rewards(
            part.pad(q[tokens]), part.mask, config.beta_train, "none", granularity=config.prime_granularity
        )
        rewards[tokens] = padded[part.mask]
        peaks.append(peak_return(padded, part.mask))
    return rewards / (torch.stack(peaks).max() + NORM_EPS) if config.prime_norm == "batch_norm" else rewards
