"""The keys of the algorithm, and of the policy's update."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from prime_megatron.settings.hooks import or_own
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.settings.reward import OverlongBufferConfig
from prime_megatron.settings.section import Section

RECIPES = ("prime", "pure", "dapo", "grpo", "rloo", "distill")
ESTIMATORS = ("rloo", "grpo", "dr_grpo")


class AlgorithmConfig(Section):
    name: Annotated[str, or_own(*RECIPES)] = "prime"
    """The recipe, which chooses the process reward and the advantage, and sets other keys' defaults."""
    advantage: Annotated[str | None, or_own(*ESTIMATORS)] = None
    """Another estimator for the outcome, beside the recipe's process rewards; or your own function, which replaces
    the recipe's advantages. null: the recipe's."""
    outcome: Literal["acc", "score"] | None = None
    """Which of a grade's two numbers the advantage takes. null: `score`, unless your own recipe says otherwise.
    The `accuracy` filter and PRIME's reward model always read `acc`."""
    filter: Annotated[str, or_own("none", "accuracy", "mixed")] = "none"
    """Which groups to train on. `accuracy` (PRIME): mean accuracy within the bounds, filled up with failing groups.
    `mixed` (DAPO): accuracies (or, without any, scores) not all equal, not filled up. Nor are the groups that your
    own function keeps."""
    oversample_factor: float = Field(default=4.0, ge=1, le=1000)
    """A step draws at most this many times `data.prompts_per_step` prompts to satisfy the filter."""
    accuracy_lower_bound: float = Field(default=0.2, ge=0, le=1)
    """The lowest mean accuracy that passes the `accuracy` filter."""
    accuracy_upper_bound: float = Field(default=0.8, ge=0, le=1)
    """The highest mean accuracy that passes the `accuracy` filter."""
    filter_truncated: bool = True
    """A group with a truncated response fails the `accuracy` filter."""
    reward_dpo_coef: float = 5.0
    """PRIME: the weight of the implicit process reward."""
    reward_gt_coef: float = 5.0
    """PRIME and RLOO: the weight of the outcome reward."""
    process_reward_coef: float = 1.0
    """PURE and `distill`: the weight of the process rewards. At 0 no PRM is loaded."""
    verifiable_reward_coef: float = 1.0
    """PURE and `distill`: the weight of the outcome reward."""
    return_method: Literal["sum", "min"] = "sum"
    """PURE: `min` makes the process return the lowest unweighted step score still to come."""
    gamma: float = Field(default=1.0, gt=0, le=1)
    """PURE: the discount per token of the process return, under `credit_assignment: gamma-decay`."""
    mask_step_separators: bool = False
    """PURE: tokens that separate steps get no advantage."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL term towards the reference."""
    kl_in: Literal["reward", "loss"] = "reward"
    """Where the KL term goes."""
    kl_kind: Literal["kl", "abs", "mse", "low_var_kl"] = "kl"
    """The KL estimator."""
    overlong_buffer: OverlongBufferConfig = OverlongBufferConfig()
    overlong_filtering: bool = False
    """Leave truncated responses out of the policy loss. They still count in their group's statistics."""

    @property
    def title(self) -> str:
        return self.name.upper() if self.name in RECIPES else self.name.rpartition(":")[2]

    def max_prompts_drawn(self, prompts_per_step: int) -> int:
        """In one round of sampling."""
        return math.ceil(round((1 if self.filter == "none" else self.oversample_factor) * prompts_per_step, 9))


class ActorConfig(OptimizerConfig):
    loss: Annotated[str, or_own("vanilla", "gspo", "cispo")] = "vanilla"
    """The policy loss. `vanilla` is PPO's clipped one. `gspo` changes the defaults of the clip ranges and the mean."""
    epochs: int = Field(default=1, ge=1, le=1000)
    """Passes over a step's responses."""
    prompts_per_update: PositiveInt | None = None
    """Prompts in one optimizer update. null: one update a step."""
    max_tokens_per_micro_batch: PositiveInt = 8192
    """The token budget of a pack, which sets activation memory and never the result. A longer response goes alone."""
    loss_agg_mode: Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"] = (
        "token-mean"
    )
    """How token losses are averaged over an update."""
    clip_ratio: PositiveFloat = 0.2
    """The clip range on both sides."""
    clip_ratio_low: PositiveFloat | None = None
    """The lower clip range. null: `clip_ratio`."""
    clip_ratio_high: PositiveFloat | None = None
    """The upper clip range. null: `clip_ratio`."""
    clip_ratio_c: float = Field(default=3.0, gt=1)
    """The dual clip: the highest ratio that counts where the advantage is negative."""
    cispo_ratio_cap: float = Field(default=5.0, ge=1)
    """CISPO: the highest ratio that weighs a token."""
    tis_imp_ratio_cap: float | None = None
    """Weigh tokens by the trainer-to-engine probability ratio, capped here. 0 or less: no weights. null: 2 with vLLM
    in bfloat16 or with an FP8 KV cache, unless top-p or top-k hide its probabilities."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus."""
    skip_zero_advantages: bool = False
    """Run no backward pass for responses that give no gradient. Only rounding changes. It pays without a filter,
    when many groups are all right or all wrong."""
