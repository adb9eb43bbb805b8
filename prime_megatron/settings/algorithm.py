"""The keys of the algorithm, and of the policy's update."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from prime_megatron.settings.conditions import NO_FILTER, NO_REFERENCE, NO_STEP_SCORES, NOT_IN_SFT, NOT_IN_TRAIN_PRM
from prime_megatron.settings.hooks import or_own
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.settings.reward import OverlongBufferConfig
from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import FIXED, FREE, REGENERATES, SCORE_WITH_MODEL, SFT, TRAIN, Misleads, Unused

RECIPES = ("prime", "pure", "dapo", "grpo", "rloo", "distill", "ppo", "vineppo")
ESTIMATORS = ("rloo", "grpo", "dr_grpo")

OTHER_FILTER = Unused(
    "algorithm.filter is {config.algorithm.filter}", lambda run: run.config.algorithm.filter != "accuracy"
)
NO_KL = Unused("algorithm.kl_coef is 0", lambda run: not run.config.algorithm.kl_coef)
NO_FORMULA = Unused("algorithm.advantage is none", lambda run: run.config.algorithm.advantage == "none")
OTHER_FORMULA = Unused("algorithm.advantage is set", lambda run: run.replaces_formula)
OTHER_ESTIMATOR = Unused(OTHER_FORMULA.reason, lambda run: run.replaces_formula and not run.uses_rloo)
# At 0 the coefficient still keeps the PRM from being loaded.
OWN_ADVANTAGE = Unused(
    OTHER_FORMULA.reason,
    lambda run: NO_FORMULA.applies(run) or (run.has_own_advantage and run.config.algorithm.process_reward_coef),
)
NOT_PRIME = Unused(
    "{config.algorithm.name} has no implicit reward model",
    lambda run: not run.has_own_recipe and run.source != "implicit",
)
NOT_RLOO = Unused("only prime and rloo read it", lambda run: not run.has_own_recipe and not run.uses_rloo)
NOT_PURE = Unused("only pure reads that", lambda run: not run.has_own_recipe and run.config.algorithm.name != "pure")
NEITHER_PURE_NOR_DISTILL = Unused(
    "only pure and distill read that",
    lambda run: not run.has_own_recipe and run.config.algorithm.name not in ("pure", "distill"),
)
NO_CLIPPING = Unused("actor.loss is {config.actor.loss}", lambda run: run.config.actor.loss not in ("vanilla", "gspo"))
NOT_VANILLA = Unused(NO_CLIPPING.reason, lambda run: run.config.actor.loss != "vanilla")
NOT_CISPO = Unused("actor.loss is not cispo", lambda run: run.config.actor.loss != "cispo")
OWN_RANGES = Unused(
    "both sides have a range of their own",
    lambda run: run.config.actor.clip_ratio_low and run.config.actor.clip_ratio_high,
)


class AlgorithmConfig(Section):
    USAGE = (TRAIN, FIXED)

    name: Annotated[str, or_own(*RECIPES)] = "prime"
    """The recipe, which chooses the process reward and the advantage, and sets other keys' defaults."""
    advantage: Annotated[str | None, or_own(*ESTIMATORS, "none")] = None
    """Another estimator for the outcome, beside the recipe's process rewards; or your own function, which replaces
    the recipe's advantages. `none` leaves only the sources in `credit`. null: the recipe's."""
    outcome: Annotated[Literal["acc", "score"] | None, NO_FORMULA] = None
    """Which of a grade's two numbers the advantage takes. null: `score`, unless your own recipe says otherwise.
    The `accuracy` filter and PRIME's reward model always read `acc`."""
    filter: Annotated[str, or_own("none", "accuracy", "mixed"), FIXED | REGENERATES] = "none"
    """Which groups to train on. `accuracy` (PRIME): mean accuracy within the bounds, filled up with failing groups.
    `mixed` (DAPO): accuracies (or, without any, scores) not all equal, not filled up. Nor are the groups that your
    own function keeps."""
    oversample_factor: Annotated[float, NO_FILTER, FIXED | REGENERATES] = Field(default=4.0, ge=1, le=1000)
    """A step draws at most this many times `data.prompts_per_step` prompts to satisfy the filter."""
    accuracy_lower_bound: Annotated[float, OTHER_FILTER, FIXED | REGENERATES] = Field(default=0.2, ge=0, le=1)
    """The lowest mean accuracy that passes the `accuracy` filter."""
    accuracy_upper_bound: Annotated[float, OTHER_FILTER, FIXED | REGENERATES] = Field(default=0.8, ge=0, le=1)
    """The highest mean accuracy that passes the `accuracy` filter."""
    filter_truncated: Annotated[bool, OTHER_FILTER, FIXED | REGENERATES] = True
    """A group with a truncated response fails the `accuracy` filter."""
    reward_dpo_coef: Annotated[float, NOT_PRIME, OTHER_ESTIMATOR] = 5.0
    """PRIME: the weight of the implicit process reward."""
    reward_gt_coef: Annotated[float, OTHER_ESTIMATOR, NOT_RLOO] = 5.0
    """PRIME and RLOO: the weight of the outcome reward."""
    process_reward_coef: Annotated[float, OWN_ADVANTAGE, NEITHER_PURE_NOR_DISTILL] = 1.0
    """PURE and `distill`: the weight of the process rewards. At 0 no PRM is loaded."""
    verifiable_reward_coef: Annotated[float, OTHER_FORMULA, NEITHER_PURE_NOR_DISTILL] = 1.0
    """PURE and `distill`: the weight of the outcome reward."""
    return_method: Annotated[Literal["sum", "min"], NO_STEP_SCORES] = "sum"
    """PURE: `min` makes the process return the lowest unweighted step score still to come."""
    gamma: Annotated[float, NO_STEP_SCORES, OTHER_FORMULA] = Field(default=1.0, gt=0, le=1)
    """PURE: the discount per token of the process return, under `credit_assignment: gamma-decay`."""
    mask_step_separators: Annotated[bool, OTHER_FORMULA, NOT_PURE] = False
    """PURE: tokens that separate steps get no advantage."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL term towards the reference."""
    kl_in: Annotated[Literal["reward", "loss"], NO_KL] = "reward"
    """Where the KL term goes."""
    kl_kind: Annotated[Literal["kl", "abs", "mse", "low_var_kl"], NO_REFERENCE] = "kl"
    """The KL estimator."""
    overlong_buffer: OverlongBufferConfig = OverlongBufferConfig()
    overlong_filtering: bool = False
    """Leave truncated responses out of the policy loss. They still count in their group's statistics."""
    warm_up_from: Annotated[str | None, FREE] = None
    """A run with `tracking.dump_rollouts` and the same data. A source whose models have had no update first learns
    from each of its steps, where `batch.log_probs` are the stored ones."""

    @property
    def title(self) -> str:
        return self.name.upper() if self.name in RECIPES else self.name.rpartition(":")[2]

    def max_prompts_drawn(self, prompts_per_step: int) -> int:
        """Return the most prompts that one round of sampling may draw to satisfy the filter."""
        return math.ceil(round((1 if self.filter == "none" else self.oversample_factor) * prompts_per_step, 9))


class ActorConfig(OptimizerConfig):
    USAGE = (TRAIN, NOT_IN_SFT, NOT_IN_TRAIN_PRM)
    INHERITED_USAGE = (TRAIN | SFT,)

    loss: Annotated[str, or_own("vanilla", "gspo", "cispo"), FIXED] = "vanilla"
    """The policy loss. `vanilla` is PPO's clipped one. `gspo` changes the defaults of the clip ranges and the mean."""
    epochs: Annotated[int, Misleads(SFT), FREE] = Field(default=1, ge=1, le=1000)
    """Passes over a step's responses."""
    prompts_per_update: Annotated[PositiveInt | None, Misleads(SFT), FREE] = None
    """Prompts in one optimizer update. null: one update a step."""
    max_tokens_per_micro_batch: Annotated[PositiveInt, TRAIN | SFT | SCORE_WITH_MODEL, FREE] = 8192
    """The token budget of a pack, which sets activation memory and never the result. A longer response goes alone."""
    loss_agg_mode: Annotated[
        Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"],
        TRAIN | SFT,
        FIXED,
    ] = "token-mean"
    """How token losses are averaged over an update."""
    clip_ratio: Annotated[PositiveFloat, NO_CLIPPING, OWN_RANGES, FIXED] = 0.2
    """The clip range on both sides."""
    clip_ratio_low: Annotated[PositiveFloat | None, NO_CLIPPING, FIXED] = None
    """The lower clip range. null: `clip_ratio`."""
    clip_ratio_high: Annotated[PositiveFloat | None, NO_CLIPPING, FIXED] = None
    """The upper clip range. null: `clip_ratio`."""
    clip_ratio_c: Annotated[float, NOT_VANILLA, FIXED] = Field(default=3.0, gt=1)
    """The dual clip: the highest ratio that counts where the advantage is negative."""
    cispo_ratio_cap: Annotated[float, NOT_CISPO, FIXED] = Field(default=5.0, ge=1)
    """CISPO: the highest ratio that weighs a token."""
    tis_imp_ratio_cap: Annotated[float | None, FREE] = None
    """Weigh tokens by the trainer-to-engine probability ratio, capped here. 0 or less: no weights. null: 2 with vLLM
    in bfloat16 or with an FP8 KV cache, unless top-p or top-k hide its probabilities."""
    entropy_coef: Annotated[float, Misleads(SFT), FREE] = 0.0
    """The weight of the entropy bonus."""
    skip_zero_advantages: Annotated[bool, Misleads(SFT), FREE] = False
    """Run no backward pass for responses that give no gradient. Only rounding changes. It pays without a filter,
    when many groups are all right or all wrong."""
