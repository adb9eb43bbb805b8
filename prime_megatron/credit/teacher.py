"""The source of on-policy distillation: how much likelier a frozen teacher finds each token than the policy does."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from prime_megatron.credit.models import LanguageModel
from prime_megatron.credit.source import RewardSource

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.credit.batch import CreditBatch
    from prime_megatron.data.batch import ProcessRewards


class Teacher(RewardSource):
    """Rewards every token by the teacher's log-prob less the policy's. The teacher has the policy's vocabulary."""

    OPTIONS = ("path",)

    def __init__(self, path: str | None = None) -> None:
        self.reward_model = LanguageModel(path)

    def conflicts(self) -> Iterable[str]:
        if not self.reward_model.path:
            yield "it needs a teacher in `path`"

    def rewards(self, batch: "CreditBatch") -> "ProcessRewards":
        from prime_megatron.data.batch import ProcessRewards

        rewards = self.reward_model.worker.outputs(batch.ragged) - batch.flat_log_probs
        return ProcessRewards(rewards, metrics={"teacher/kl": -rewards.mean().item()})

    def advantages(self, batch: "CreditBatch") -> "Tensor":
        process = self.rewards(batch)
        assert process.per_token is not None
        self.log(kl=process.metrics["teacher/kl"])
        return batch.pad(process.per_token)
