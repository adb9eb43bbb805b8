"""A step's advantages: pads the batch for the recipe's function or the user's, and checks what comes back."""

import torch
from torch import Tensor

from prime_megatron.algorithms import kl_penalty
from prime_megatron.algorithms.common import mixed_groups, whiten
from prime_megatron.config import Config
from prime_megatron.data.batch import Batch, ProcessRewards, row_mask
from prime_megatron.data.steps import transcript_steps
from prime_megatron.data.tokenizer import Tokenizer
from prime_megatron.recipes import ESTIMATORS, Recipe
from prime_megatron.recipes.arguments import OUTCOME_PARTS, advantages_of
from prime_megatron.settings.hooks import load_hook
from prime_megatron.support.user_code import NamedCall
from prime_megatron.workers.checking import checked_tensor


class Advantages:
    """The recipe's share of a step's advantages, or that of the function which `algorithm.advantage` names."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._algorithm, self._outcome, self._seed = config.algorithm, config.outcome, config.run.seed
        self._tokenizer, self._recipe, name = tokenizer, config.recipe, config.algorithm.advantage
        self._function = advantages_of(self._recipe, f"algorithm.name ({config.algorithm.name})")
        self._built_in: Recipe | None = None if self._recipe.has_own_advantages else self._recipe
        """The recipe whose `group_advantages` is `_function`. None for a user's function."""
        self._estimator: NamedCall | None = None
        """Takes over the outcome, beside the recipe's own handling of its process rewards."""
        if name in ESTIMATORS:
            other = ESTIMATORS[name](config.algorithm, config.reward_model, config.data.max_response_length)
            estimator = advantages_of(other, f"algorithm.advantage ({name})")
            if not self._recipe.source():
                self._function, self._built_in = estimator, other
            elif not self._built_in or type(other).group_advantages is not type(self._recipe).group_advantages:
                self._estimator = estimator
        elif name and name != "none":
            self._function, self._built_in = load_hook("algorithm.advantage", name), None

    @property
    def needs_accuracy(self) -> bool:
        return self._algorithm.advantage != "none" and (self._outcome == "acc" or "acc" in self._function.names)

    def __call__(self, batch: Batch, process: ProcessRewards, step: int) -> Tensor:
        """Return the advantages, [tokens]. They are the same on every rank, even if a function draws random numbers."""
        if self._algorithm.advantage == "none":
            return torch.zeros_like(batch.rollout_log_probs)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed * 2**24 + step)
            return self._compute(batch, process)

    def _compute(self, batch: Batch, process: ProcessRewards) -> Tensor:
        kl = self._kl_rewards(batch)
        outcomes = batch.acc if self._outcome == "acc" else batch.scores
        if self._built_in and not _tells_responses_apart(outcomes + batch.penalties, process, batch.n):
            return torch.zeros_like(kl)  # Normalising would turn the KL term or the baseline's noise into full updates.
        scores = outcomes + batch.penalties + batch.row_sums(kl)
        per_row = {"scores": scores, "acc": batch.acc, "outcomes": outcomes, "penalties": batch.penalties}
        per_token = {"process_rewards": process.per_token, "kl_rewards": kl}
        if "separators" in self._function.names:
            per_token |= self._step_marks(batch, process)
        if not self._built_in and process.per_token is None:
            per_token["process_rewards"] = torch.zeros_like(kl)

        advantages = torch.empty(len(batch.tokens))
        for part, rows, tokens in batch.padded_parts() if self._built_in else batch.parts(None):
            given: dict = {name: values[rows].clone() for name, values in per_row.items()} | {"mask": part.mask.clone()}
            for name in per_token.keys() & self._function.names:
                given[name] = None if (values := per_token[name]) is None else part.pad(values[tokens])
            advantages[tokens] = self._of_part(given | {"n": batch.n}, part.mask)[part.mask]
        if not (self._built_in and self._built_in.whitens):
            return advantages
        separators = per_token.get("separators")
        advantages = whiten(advantages, None if separators is None else ~separators)
        # With no outcome beside them, the whitening has scaled shrunken process rewards back to full size.
        return advantages if self._recipe.outcome_weight else process.signal_share * advantages

    def _of_part(self, given: dict, mask: Tensor) -> Tensor:
        if self._estimator is None:
            return checked_tensor(self._function.label, self._function(given), mask).detach().float()
        without_outcome = {name: torch.zeros_like(given[name]) for name in ("scores", *OUTCOME_PARTS) if name in given}
        process = checked_tensor(self._function.label, self._function(given | without_outcome), mask)
        outcome = self._estimator(given | {"process_rewards": None})
        if self._algorithm.advantage == "rloo":  # which has applied a weight of its own
            outcome = outcome / (self._algorithm.reward_gt_coef or 1)
        return process + self._recipe.outcome_weight * outcome

    def _kl_rewards(self, batch: Batch) -> Tensor:
        algorithm = self._algorithm
        if not algorithm.kl_coef or algorithm.kl_in != "reward":
            return torch.zeros_like(batch.rollout_log_probs)
        assert batch.old_log_probs is not None and batch.ref_log_probs is not None
        return -algorithm.kl_coef * kl_penalty(batch.old_log_probs, batch.ref_log_probs, algorithm.kl_kind)

    def _step_marks(self, batch: Batch, process: ProcessRewards) -> dict[str, Tensor]:
        steps = (
            process.steps.steps
            if process.steps
            else [transcript_steps(batch.transcript(row), self._tokenizer) for row in range(len(batch.lengths))]
        )
        separators = batch.marks([each.separators for each in steps]) & self._algorithm.mask_step_separators
        separators[batch.last_tokens] = False  # so that stopping is still learned
        step_ends = batch.marks([each.ends for each in steps])
        if scored := process.steps:  # a step that the PRM could not read takes no part
            listed = row_mask(torch.tensor([len(each.ends) for each in steps]))
            step_ends = step_ends.masked_scatter(step_ends, scored.mask[:, : listed.shape[1]][listed])
        return {"step_ends": step_ends, "separators": separators}


def _tells_responses_apart(outcomes: Tensor, process: ProcessRewards, n: int) -> bool:
    has_process_rewards = process.per_token is not None and bool(process.per_token.any())
    return has_process_rewards or bool(mixed_groups(outcomes, n).any())
