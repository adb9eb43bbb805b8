"""A source that trains a model: its mean log-ratio over each prefix learns to foretell the outcome.

prime-megatron train quickstart run.dir=runs/prefix algorithm.name=grpo credit.prefix.weight=0.05 \\
    credit.prefix.source=examples/prefix_loss.py:PrefixValue
"""

import torch
from torch import Tensor

from prime_megatron import CreditBatch, CreditSource, LanguageModel, Rows
from prime_megatron.algorithms import compute_return


class PrefixValue(CreditSource):
    def __init__(self, lr: float = 1e-6, scale: float = 10.0, margin: float = 5.0) -> None:
        self.model, self.scale, self.margin = LanguageModel(lr=lr), scale, margin

    def advantages(self, batch: CreditBatch) -> Tensor:
        q = self.model.log_probs(batch) - batch.log_probs
        returns = compute_return(q - q[batch.mask].mean(), batch.mask)
        return (returns - returns[batch.mask].mean()) / (returns[batch.mask].std() + 1e-6)

    def learn(self, batch: CreditBatch) -> None:
        group_acc = batch.acc.view(-1, batch.n).mean(1).repeat_interleave(batch.n)
        sign, prior = 2 * batch.acc - 1, group_acc.logit(eps=0.05)
        weight = (batch.acc - group_acc).abs()  # the rarer outcome of a group counts for more

        def loss(log_probs: Tensor, rows: Rows) -> Tensor:
            mean_q = (log_probs - rows.take(batch.log_probs)).cumsum(1) / rows.mask.cumsum(1)
            logits = rows.take(sign)[:, None] * (self.scale * mean_q + rows.take(prior)[:, None])
            losses = torch.nn.functional.softplus(self.margin - logits) * rows.mask
            return rows.take(weight) * losses.sum(1) / rows.mask.sum(1)

        self.log(**self.model.update(batch, loss))
