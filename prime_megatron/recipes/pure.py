"""PURE: min-form credit from step-level scores."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from prime_megatron.recipes.base import Recipe

if TYPE_CHECKING:
    from torch import Tensor


class Pure(Recipe):
    defaults = {"algorithm": {"kl_coef": 0.001, "kl_kind": "low_var_kl", "mask_step_separators": True}}
    reward_model = "step"
    whitens = True

    def conflicts(self) -> Iterable[str]:
        algorithm, reward_model = self.algorithm, self.reward_model_config
        if not algorithm.process_reward_coef and not algorithm.verifiable_reward_coef:
            yield "algorithm.process_reward_coef and algorithm.verifiable_reward_coef are both 0: there is no reward"
        if algorithm.gamma < 1 and reward_model.credit_assignment != "gamma-decay":
            yield "algorithm.gamma applies only under reward_model.credit_assignment: gamma-decay"
        if algorithm.gamma < 1 and algorithm.return_method == "min":
            yield "algorithm.return_method: min takes a minimum, which algorithm.gamma cannot discount"

    @property
    def outcome_weight(self) -> float:
        return self.algorithm.verifiable_reward_coef

    def group_advantages(
        self,
        outcomes: "Tensor",
        penalties: "Tensor",
        kl_rewards: "Tensor",
        process_rewards: "Tensor | None",
        step_ends: "Tensor",
        separators: "Tensor",
        mask: "Tensor",
        n: int,
    ) -> "Tensor":
        from prime_megatron.algorithms import compute_pure_advantage, compute_return
        from prime_megatron.algorithms.common import last_token_mask
        from prime_megatron.algorithms.returns import lowest_ahead

        algorithm, rewards, ahead = self.algorithm, kl_rewards.clone(), None
        rewards[last_token_mask(mask)] += algorithm.verifiable_reward_coef * outcomes + penalties
        if process_rewards is not None and algorithm.return_method == "min":
            ahead = algorithm.process_reward_coef * lowest_ahead(process_rewards, step_ends)
        elif process_rewards is not None:
            ahead = algorithm.process_reward_coef * compute_return(process_rewards, mask, gamma=algorithm.gamma)
        return compute_pure_advantage(
            rewards, mask, n, self.max_response_length, whiten=False, separator_mask=separators, process_returns=ahead
        )
