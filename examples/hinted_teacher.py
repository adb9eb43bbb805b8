"""Your own source of credit: the policy is its own teacher, when it is told the answer.

prime-megatron train quickstart run.dir=runs/hinted credit.hint.weight=0.1 \\
    credit.hint.source=examples/hinted_teacher.py:Hinted
"""

from torch import Tensor

from prime_megatron import CreditBatch, CreditSource


class Hinted(CreditSource):
    def __init__(self, text: str = "The answer is") -> None:
        self.text = text

    def advantages(self, batch: CreditBatch) -> Tensor:
        pairs = zip(batch.questions, batch.ground_truths, strict=True)
        hinted = [f"{question} {self.text} {answer}" for question, answer in pairs]
        return self.policy.log_probs(batch, questions=hinted) - batch.log_probs
