"""RLOO: a leave-one-out baseline for each source of reward."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from prime_megatron.recipes.base import Recipe

if TYPE_CHECKING:
    from torch import Tensor


class Rloo(Recipe):
    whitens = True

    def conflicts(self) -> Iterable[str]:
        if not self.algorithm.reward_gt_coef:
            yield "algorithm.reward_gt_coef is 0, which leaves RLOO no reward"

    @property
    def outcome_weight(self) -> float:
        return self.algorithm.reward_gt_coef

    def group_advantages(self, scores: "Tensor", process_rewards: "Tensor | None", mask: "Tensor", n: int) -> "Tensor":
        from prime_megatron.algorithms import compute_rloo_advantage

        options = self.algorithm.model_dump() | {"prime_granularity": self.reward_model_config.prime_granularity}
        return compute_rloo_advantage(process_rewards, scores, n, options, mask, whiten=False)[0]
