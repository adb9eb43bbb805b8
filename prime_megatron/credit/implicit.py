"""PRIME's source: a language model φ learns from the outcomes, and its log-ratio q to a reference is the reward."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from prime_megatron.credit.models import LanguageModel, TrainingConfig
from prime_megatron.credit.options import checked_options
from prime_megatron.credit.source import RewardSource
from prime_megatron.settings.reward_model import RewardModelConfig

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.credit.batch import CreditBatch
    from prime_megatron.data.batch import Batch, ProcessRewards


class Implicit(RewardSource):
    """Rewards every token by its log-ratio. Its options are the keys of `reward_model` that PRIME reads."""

    OPTIONS = (
        *("path", "ref_path", "update", "loss_type", "beta_train", "prime_granularity", "prime_norm"),
        *TrainingConfig.model_fields,
    )

    def __init__(self, **options: Any) -> None:
        if options.get("update") == "reverse":
            options.setdefault("loss_type", "dpo")
        self.settings = settings = checked_options(RewardModelConfig, options, self.OPTIONS)
        training = {} if settings.update == "none" else settings.model_dump(include=set(TrainingConfig.model_fields))
        self.reward_reference = LanguageModel(settings.ref_path)
        self.reward_model = LanguageModel(settings.path, **training)
        self.reward_reference.like_policy = self.reward_model.like_policy = True
        self.learns_first = settings.update == "before"
        self.needs_accuracy = settings.update != "none"
        # Of the current step, so that `rewards` and `learn` make each pass once.
        self._referenced: tuple[CreditBatch, Batch] | None = None
        self._scored_log_ratios: Tensor | None = None

    def conflicts(self) -> Iterable[str]:
        if self.settings.update == "none" and self.settings.path == self.settings.ref_path:
            yield "with `update: none` the model stays equal to its reference, so name a trained one in `path`"

    def rewards(self, batch: "CreditBatch") -> "ProcessRewards":
        from prime_megatron.credit.implicit_rewards import process_rewards

        rounding_variance = self.policy.worker.rounding_variance(batch.ragged)
        self._scored_log_ratios = self.log_ratios(self._with_reference(batch))
        return process_rewards(batch.ragged, self._scored_log_ratios, self.settings, rounding_variance)

    def advantages(self, batch: "CreditBatch") -> "Tensor":
        """Return PRIME's advantages for the process rewards alone."""
        from prime_megatron.algorithms import compute_rloo_advantage

        process = self.rewards(batch)
        assert process.per_token is not None
        self.log(**{name.removeprefix("rm/"): value for name, value in process.metrics.items()})
        rewards, no_outcomes = batch.pad(process.per_token), 0 * batch.scores
        return (
            process.signal_share * compute_rloo_advantage(rewards, no_outcomes, batch.n, self.settings, batch.mask)[0]
        )

    def learn(self, batch: "CreditBatch") -> None:
        """Train φ to tell right responses from wrong ones by their summed log-ratios."""
        from prime_megatron.algorithms.prime import dpo_targets
        from prime_megatron.credit.implicit_rewards import outcome_loss

        settings, worker = self.settings, self.reward_model.worker
        if settings.update == "none":
            return
        updates = []
        for part, _, tokens in list(self._with_reference(batch).parts(settings.prompts_per_update)) * settings.epochs:
            targets = None
            if settings.loss_type == "dpo":
                scored = self._scored_log_ratios if settings.update == "reverse" else None
                q = self.log_ratios(part) if scored is None else scored[tokens]
                targets = dpo_targets(part.row_sums(q), part.acc, part.n)
            updates.append(worker.update(part, outcome_loss(part, targets, settings)))
        self.log(**worker.summarize(updates))

    def log_ratios(self, batch: "Batch") -> "Tensor":
        """Return q, [tokens], for a batch that has the log-probs of this source's reference."""
        assert batch.ref_log_probs is not None
        return self.reward_model.worker.outputs(batch) - batch.ref_log_probs

    def _with_reference(self, batch: "CreditBatch") -> "Batch":
        """Return the responses with the log-probs of this source's reference, which may not be the run's."""
        if self._referenced is None or self._referenced[0] is not batch:
            log_probs = self.reward_reference.worker.outputs(batch.ragged)
            self._referenced = batch, replace(batch.ragged, ref_log_probs=log_probs)
        return self._referenced[1]
