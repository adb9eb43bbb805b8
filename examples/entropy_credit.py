"""Your own source of credit: a response's outcome goes mostly to the tokens where the policy had a choice.

prime-megatron train quickstart run.dir=runs/entropy algorithm.advantage=none \\
    credit.forks.source=examples/entropy_credit.py:ByEntropy
"""

from torch import Tensor

from prime_megatron import CreditBatch, CreditSource
from prime_megatron.algorithms import compute_grpo_advantage


class ByEntropy(CreditSource):
    def advantages(self, batch: CreditBatch) -> Tensor:
        mean_entropy = batch.entropy.sum(1, keepdim=True) / batch.mask.sum(1, keepdim=True)
        weights = batch.entropy / mean_entropy.clamp(min=1e-6)
        self.log(largest_weight=weights.max())
        return weights * compute_grpo_advantage(batch.scores, batch.mask, batch.n)
