"""The policy: its log-probs before a step's update, and that update."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from prime_megatron.algorithms import agg_loss, compute_policy_loss_vanilla, kl_penalty
from prime_megatron.algorithms.common import masked_mean
from prime_megatron.algorithms.policy_loss import LOSSES, TokenLosses, importance_weights, row_weights
from prime_megatron.backend.learner import Learner
from prime_megatron.backend.model import Loss, NextTokens
from prime_megatron.backend.packing import Pack, Sequences
from prime_megatron.credit.roles import Role
from prime_megatron.data.batch import Batch, row_mask
from prime_megatron.errors import UserError
from prime_megatron.kernels.transfer import to_device
from prime_megatron.settings.algorithm import ActorConfig, AlgorithmConfig
from prime_megatron.settings.hooks import ARGUMENTS, load_hook
from prime_megatron.support.user_code import NamedCall
from prime_megatron.workers.checking import check_shape, checked_tensor
from prime_megatron.workers.engine_gap import EngineGap
from prime_megatron.workers.language import LanguageWorker, Lora, Metrics, Scoring, mean_over_updates, sequences_of

ROUNDING_SAMPLE_TOKENS = 2048
TYPICAL_BFLOAT16_ROUNDING = 0.04  # stands in for a gap that is not only rounding; SmolLM2-135M's mean gap is 0.03


class PolicyWorker(LanguageWorker):
    learner: Learner

    def __init__(
        self,
        role: Role,
        folder: Path,
        scoring: Scoring,
        actor: ActorConfig,
        algorithm: AlgorithmConfig,
        max_response_length: int,
        stale_cap: float | None = None,
        lora: Lora | None = None,
        gap: EngineGap | None = None,
    ) -> None:
        super().__init__(role, folder, scoring, lora)
        self.first_pass: Tensor | None = None
        """The log-probs and entropies, [tokens, 2], that the last `update` saw in its first pass over the batch."""
        self._actor, self._algorithm, self._max_response_length = actor, algorithm, max_response_length
        self._gap, cap = gap or EngineGap(), actor.tis_imp_ratio_cap
        # The caps of the importance weights. Tokens without one weigh 1.
        self._fresh_cap = self._gap.default_cap if cap is None else cap if cap > 0 else None
        self._stale_cap = cap if cap is not None and cap > 0 else stale_cap
        if actor.loss in LOSSES:
            self._loss = NamedCall(actor.loss, partial(LOSSES[actor.loss], config=actor), ARGUMENTS["actor.loss"])
        else:
            self._loss = load_hook("actor.loss", actor.loss)

    def sequences(self, batch: Batch) -> Sequences:
        """Only the policy replays. A token's experts were chosen at the token before it, which is what is fed in."""
        if batch.experts is None:
            return sequences_of(batch)
        rows = list(batch.rows(batch.experts))
        for number, transcript in enumerate(batch.transcripts or ()):
            own = torch.from_numpy(transcript.is_own)
            rows[number] = rows[number].new_zeros(len(own), rows[number].shape[1]).index_put((own,), rows[number])
        return replace(sequences_of(batch), experts=[row[1:] for row in rows])

    def log_probs_and_entropy(self, batch: Batch) -> Tensor:
        """Return both for each token, [tokens, 2], at the sampling temperature."""
        with self.offloader.phase("scoring", self.name):
            wanted = NextTokens(batch.tokens, self.scoring.temperature, "value")
            return self.model.infer(self.sequences(batch), self.scoring.budget, wanted)

    def rounding_variance(self, batch: Batch) -> float | None:
        """Estimate the variance that rounding alone gives the difference of two passes' log-probs of a token.

        The engine and the trainer are two such passes. The trainer's is made here for a few groups, if it is missing.
        In float32 the rounding is too small to matter, and the result is None.
        """
        if self.scoring.runtime.dtype == torch.float32:
            return None
        if not self._gap.is_only_rounding:
            return TYPICAL_BFLOAT16_ROUNDING**2
        if batch.old_log_probs is None:
            batch, _, _ = next(batch.parts(math.ceil(len(batch.prompts) * ROUNDING_SAMPLE_TOKENS / len(batch.tokens))))
        old = self.log_probs(batch) if batch.old_log_probs is None else batch.old_log_probs
        return (old - batch.rollout_log_probs)[batch.ages == batch.ages.min()].square().mean().item()

    def update(self, batch: Batch, advantages: Tensor, lr: float) -> Metrics:
        parts = list(batch.parts(self._actor.prompts_per_update))
        with self.offloader.phase("policy_update", "policy"):
            results = [self._update(part, advantages[tokens], lr) for part, _, tokens in parts * self._actor.epochs]
        updates, outputs, loads = zip(*results, strict=True)
        self.first_pass = torch.cat(outputs[: len(parts)])
        log_probs, entropy = self.first_pass.unbind(1)
        old = log_probs if batch.old_log_probs is None else batch.old_log_probs
        metrics = mean_over_updates("actor", updates) | {"actor/lr": lr, "actor/entropy": entropy.mean().item()}
        if (fresh := batch.ages == 0).any():
            metrics["rollout/logprob_gap"] = self._gap.unexplained(old, batch.rollout_log_probs)[fresh].mean().item()
        if self._fresh_cap or self._stale_cap:
            ratios, caps = self._importance(old, batch, slice(None))
            metrics["rollout/capped_fraction"] = (ratios >= caps).float().mean().item()
            metrics["rollout/effective_sample_fraction"] = (ratios.mean() ** 2 / ratios.square().mean()).item()
        if self.model.architecture.experts:
            metrics |= _expert_metrics(torch.stack(loads[: len(parts)]).sum(0), batch)
        if batch.ref_log_probs is not None:
            metrics["actor/kl"] = kl_penalty(old, batch.ref_log_probs, self._algorithm.kl_kind).mean().item()
        return metrics

    def backward(self, batch: Batch, advantages: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the loss's gradient, without applying it. Returns the tokens' weights, outputs and experts' load."""
        actor = self._actor
        counts = batch.lengths * ~batch.truncated if self._algorithm.overlong_filtering else batch.lengths
        # Taken over the whole update, these make the loss a plain sum over packs and ranks.
        weights = row_weights(counts, actor.loss_agg_mode, self._max_response_length).float()
        weights = weights.repeat_interleave(batch.lengths)

        def pack_loss(outputs: Tensor, pack: Pack) -> Tensor:
            if not pack.rows:
                return outputs.sum()
            losses, _ = self._token_losses(outputs, batch, advantages, pack.slots, torch.tensor(pack.read_counts))
            own = to_device(weights[pack.slots], outputs.device)
            return agg_loss(losses, own, weights=own)

        wanted = NextTokens(batch.tokens, self.scoring.temperature, "gradient" if actor.entropy_coef else "value")
        return weights, *self._backward(batch, advantages * weights, wanted, pack_loss)

    def _update(self, batch: Batch, advantages: Tensor, lr: float) -> tuple[Metrics, Tensor, Tensor]:
        """Make one optimizer update. Returns its metrics, the model's outputs, and the experts' load."""
        actor = self._actor
        weights, outputs, load = self.backward(batch, advantages)

        # Once more over the whole update, so that the figures do not depend on how it was split.
        log_probs = outputs[:, 0]
        old = log_probs if batch.old_log_probs is None else batch.old_log_probs
        parts = [(tokens, part.lengths) for part, _, tokens in batch.padded_parts()]
        results = [self._token_losses(outputs[at], batch, advantages, at, lengths) for at, lengths in parts]
        losses, flags = map(torch.cat, zip(*results, strict=True))
        loss = agg_loss(losses, weights, weights=weights).item()
        _, clipped, ppo_kl, dual_clipped = compute_policy_loss_vanilla(
            old, log_probs, advantages, weights, config=actor
        )
        if actor.loss != "vanilla":
            clipped, dual_clipped = masked_mean(flags.float(), weights), torch.zeros(())
        metrics = {"loss": loss, "grad_norm": self.learner.step(loss, lr), "ppo_kl": ppo_kl.item()}
        metrics |= {"clip_fraction": clipped.item(), "clip_fraction_lower": dual_clipped.item()}
        return metrics, outputs, load

    def _backward(self, batch: Batch, weighted: Tensor, wanted: NextTokens, loss: Loss) -> tuple[Tensor, Tensor]:
        """Return all rows' outputs and the experts' load. `weighted` are the advantages times their loss weights."""
        sequences, budget, skipped = self.sequences(batch), self.scoring.budget, frozenset[int]()
        if self._actor.skip_zero_advantages:
            skipped = frozenset(row for row, own in enumerate(batch.rows(weighted)) if not own.any())
        outputs = self.learner.backward(replace(sequences, left_out=skipped), budget, wanted, loss)
        load = self.model.expert_load
        if skipped:
            trained = frozenset(range(len(batch.lengths))) - skipped
            outputs += self.model.infer(replace(sequences, left_out=trained), budget, wanted)
            load = load + self.model.expert_load
        return outputs, load

    def _token_losses(
        self, outputs: Tensor, batch: Batch, advantages: Tensor, at: Tensor | slice, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each token's loss, and whether it was clipped. `outputs` are of the whole rows `at` in `batch`."""
        actor, algorithm, device = self._actor, self._algorithm, outputs.device
        log_probs, entropy = outputs.unbind(1)
        old = log_probs.detach() if batch.old_log_probs is None else to_device(batch.old_log_probs[at], device)
        mask = row_mask(lengths)
        # By index: selecting with a mask would make the host wait for a GPU.
        places, mask = to_device(mask.flatten().nonzero()[:, 0], device), to_device(mask, device)
        flat = {"log_probs": log_probs, "old_log_probs": old, "advantages": to_device(advantages[at], device)}
        padded = {name: x.new_zeros(mask.numel()).index_copy(0, places, x).view(mask.shape) for name, x in flat.items()}
        losses = self._loss(padded | {"mask": mask})
        if isinstance(losses, TokenLosses):
            losses, clipped, _ = losses
        else:
            clipped = torch.zeros_like(mask)
            check_shape(self._loss.label, losses, mask)
            if not log_probs.requires_grad:  # the pass over the whole update, which is on the host
                checked_tensor(self._loss.label, losses, mask, padded["log_probs"], padded["advantages"])
            elif not losses.requires_grad:
                raise UserError(f"{self._loss.label} returned a loss that has no gradient with respect to log_probs")
        losses = losses.flatten()[places]

        if self._fresh_cap or self._stale_cap:
            losses = losses * self._importance(old, batch, at)[0]
        if actor.entropy_coef:
            losses = losses - actor.entropy_coef * entropy
        if algorithm.kl_coef and algorithm.kl_in == "loss":
            assert batch.ref_log_probs is not None
            losses = losses + algorithm.kl_coef * kl_penalty(
                log_probs, to_device(batch.ref_log_probs[at], device), algorithm.kl_kind
            )
        return losses, clipped.flatten()[places]

    def _importance(self, old: Tensor, batch: Batch, at: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Each token's importance weight and its cap. A token that is not weighed has 1, and an infinite cap."""
        caps = torch.where(batch.ages[at] > 0, self._stale_cap or math.inf, self._fresh_cap or math.inf)
        sampled, caps = to_device(batch.rollout_log_probs[at], old.device), to_device(caps, old.device)
        return importance_weights(old, sampled, caps).where(caps < math.inf, 1.0), caps


class PolicyOutputs:
    """The policy's log-probs and entropies on a step's batch before its update. They are computed when first read."""

    def __init__(self, policy: PolicyWorker, batch: Batch, with_entropy: bool) -> None:
        self._policy, self._batch, self._with_entropy = policy, batch, with_entropy
        self._outputs: Tensor | None = None

    def log_probs(self) -> Tensor:
        return self._read()[:, 0].contiguous()

    def entropy(self) -> Tensor:
        assert self._with_entropy
        return self._read()[:, 1].contiguous()

    def keep_first_pass(self) -> None:
        """Call this after the update. If nothing was read before it, it was a single one, and saw the old weights."""
        if self._outputs is None:
            self._outputs = self._policy.first_pass

    def _read(self) -> Tensor:
        if self._outputs is None:
            policy, batch = self._policy, self._batch
            self._outputs = (
                policy.log_probs_and_entropy(batch) if self._with_entropy else policy.log_probs(batch)[:, None]
            )
        return self._outputs


def _expert_metrics(load: Tensor, batch: Batch) -> Metrics:
    """Summarize how evenly the tokens were spread over the experts. `load` is [layers, experts]."""
    busiest = load.amax(1) / load.double().mean(1).clamp(min=1e-9)
    replayed = 0.0 if batch.experts is None else (batch.experts[:, :2] > 0).any(1).double().mean().item()
    return {
        "moe/max_load": busiest.mean().item(),
        "moe/worst_layer_load": busiest.max().item(),
        "moe/idle_fraction": (load == 0).double().mean().item(),
        "moe/replayed_fraction": replayed,
    }
