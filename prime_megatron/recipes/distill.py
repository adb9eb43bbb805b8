"""On-policy distillation: a token's process reward is how much likelier a frozen teacher finds it than the policy."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from prime_megatron.recipes.base import Recipe

if TYPE_CHECKING:
    from torch import Tensor


class Distill(Recipe):
    reward_model = "teacher"

    def conflicts(self) -> Iterable[str]:
        if not self.algorithm.process_reward_coef:
            yield "algorithm.process_reward_coef is 0, which leaves the teacher no say"

    @property
    def outcome_weight(self) -> float:
        return self.algorithm.verifiable_reward_coef

    def group_advantages(self, scores: "Tensor", process_rewards: "Tensor", mask: "Tensor", n: int) -> "Tensor":
        outcome = self.outcome_weight * self._group_normalised(scores, mask, n)
        return outcome + self.algorithm.process_reward_coef * process_rewards
