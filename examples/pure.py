"""PURE, written as your own source of credit. It gives the same updates as the built-in recipe.

prime-megatron train quickstart run.dir=runs/own_pure algorithm.name=grpo algorithm.advantage=none \\
    'credit.pure={source: examples/pure.py:MinForm, path: runs/quickstart_prm/reward_model}'
"""

import torch

from prime_megatron import CreditSource, LanguageModel, StepModel
from prime_megatron.algorithms import compute_pure_advantage, kl_penalty


class MinForm(CreditSource):
    def __init__(self, path: str, temperature: float = 0.1, kl_coef: float = 0.001) -> None:
        self.prm, self.reference = StepModel(path), LanguageModel()
        self.temperature, self.kl_coef = temperature, kl_coef

    def advantages(self, batch) -> torch.Tensor:
        scores = self.prm.scores(batch)
        scored = batch.step_ends & ~scores.isnan()  # a step that is too long for the PRM takes no part
        # The lower a step's score, the more of the response's weight it gets.
        weights = (-scores / self.temperature).masked_fill(~scored, -torch.inf).softmax(1)
        rewards = (weights * scores).nan_to_num()
        rewards -= self.kl_coef * kl_penalty(batch.log_probs, self.reference.log_probs(batch), "low_var_kl")
        rewards[torch.arange(len(rewards)), batch.mask.sum(1) - 1] += batch.scores
        self.log(score=scores[scored].mean())
        return compute_pure_advantage(
            rewards, batch.mask, batch.n, batch.max_response_length, separator_mask=batch.separators
        )
