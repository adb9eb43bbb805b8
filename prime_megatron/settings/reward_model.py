"""The reward model's keys, and those of `train-prm`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from prime_megatron.settings.hooks import or_own
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.settings.parallel import ParallelConfig


class RewardModelConfig(OptimizerConfig):
    path: str | None = None
    """PURE: the step PRM. PRIME: the reward model's first weights, or null for the policy's. `distill`: the
    teacher."""
    ref_path: str | None = None
    """PRIME and `score`: the model that the implicit reward model is compared with. null: `model.path`, or in `score`
    the one that it was trained against."""
    function: Annotated[str | None, or_own()] = None
    """PURE and `score`: your own function that scores each step, in place of a PRM."""
    parallel: ParallelConfig | None = None
    """PURE and `score`: the PRM's own layout, with the keys of `parallel`. null: the run's."""
    grad_clip: PositiveFloat = 10.0
    """The largest global gradient norm."""
    prompts_per_update: PositiveInt | None = None
    """PRIME: prompts in one optimizer update. null: one update a step."""
    epochs: int = Field(default=1, ge=1, le=1000)
    """PRIME: passes of the reward model over a step's responses."""
    update: Literal["before", "after", "reverse", "none"] = "before"
    """PRIME: when the reward model is updated, relative to scoring."""
    loss_type: Literal["ce", "dpo"] = "ce"
    """PRIME: the reward model's loss. The default under `update: reverse` is `dpo`."""
    beta_train: PositiveFloat = 0.05
    """PRIME: the scale of the log-ratio."""
    prime_granularity: Literal["token", "whole"] = "token"
    """PRIME: a reward on every token, or their sum on the last one."""
    prime_norm: Literal["batch_norm", "none"] = "batch_norm"
    """PRIME: divide by the batch's largest absolute return."""
    credit_assignment: PositiveFloat | Literal["strict min-form", "sum", "gamma-decay"] = 0.1
    """PURE: the temperature of the min-form weighting, or a named mode. `sum` leaves the scores unweighted."""
    format: Literal["auto", "separator", "skywork", "math_shepherd", "rlhflow", "implicit"] = "auto"
    """PURE, `score` and `train-prm`: how the PRM reads steps and gives their scores. `auto` follows the model.
    `implicit` makes `score` take a language model for an implicit reward model."""
    step_separator: str = Field(default="\n", min_length=1)
    """PURE and `train-prm`: follows each step in the PRM's input. Unless set, the one that the PRM was trained
    with, if that is known."""
    prompt: Literal["rendered", "question", "chat"] = "rendered"
    """PURE and `train-prm`: the PRM reads the prompt rendered as for a policy, the plain question, or the question
    in its own chat template. Unless set, as the PRM was trained, if that is known."""
    max_length: PositiveInt | None = None
    """PURE and `train-prm`: the most tokens that the PRM reads at once. Longer solutions are read in windows.
    null: its context length."""
    max_tokens_per_micro_batch: PositiveInt | None = None
    """PURE: the PRM's token budget. null: the actor's."""
    micro_batch_size: PositiveInt | None = None
    """PURE: a fixed number of responses a micro-batch, in place of the token budget."""


class PrmTrainingConfig(OptimizerConfig):
    solutions_per_step: PositiveInt = 64
    """Labelled solutions in one update."""
    max_tokens_per_micro_batch: PositiveInt = 8192
    """The token budget of a pack."""
    head_steps: NonNegativeInt = 100
    """The first steps of the run train the head alone."""
    head_lr: PositiveFloat = 1e-4
    """The learning rate of those steps. `lr` and its schedule apply to the rest."""
