"""GRPO and its variants: every token gets its response's outcome, compared with the group's."""

from typing import TYPE_CHECKING

from prime_megatron.recipes.base import Recipe

if TYPE_CHECKING:
    from torch import Tensor


class Grpo(Recipe):
    pass


class Dapo(Grpo):
    defaults = {
        "algorithm": {"filter": "mixed", "oversample_factor": 30.0},
        "actor": {"clip_ratio_low": 0.2, "clip_ratio_high": 0.28, "clip_ratio_c": 10.0},
        "reward": {"wrong_score": -1.0},
    }


class DrGrpo(Recipe):
    def group_advantages(self, scores: "Tensor", mask: "Tensor", n: int) -> "Tensor":
        from prime_megatron.algorithms import compute_grpo_advantage

        return compute_grpo_advantage(scores, mask, n, divide_by_std=False)
