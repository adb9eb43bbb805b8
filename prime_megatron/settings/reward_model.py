"""The reward model's keys, and those of `train-prm`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from prime_megatron.settings.conditions import (
    NO_IMPLICIT_MODEL,
    NO_REWARD_MODEL,
    NO_STEP_SCORES,
    NOT_IN_SFT,
    NOT_IN_TRAIN_PRM,
)
from prime_megatron.settings.hooks import or_own
from prime_megatron.settings.optimizer import OptimizerConfig
from prime_megatron.settings.parallel import ParallelConfig
from prime_megatron.settings.usage import (
    EVAL,
    FIXED,
    FREE,
    SCORE,
    SCORE_WITH_MODEL,
    SFT,
    TRAIN,
    TRAIN_PRM,
    Instead,
    Misleads,
    Unused,
)

READS_STEPS = TRAIN | TRAIN_PRM | SCORE_WITH_MODEL
BY_FUNCTION = Unused("reward_model.function scores the steps", lambda run: run.source == "function", TRAIN)
NO_PRM = Unused("{config.algorithm.name} loads no step PRM here", lambda run: run.source not in ("prm", "own"), TRAIN)
NO_STEP_FUNCTION = Unused("there is no reward_model.function", lambda run: not run.config.reward_model.function)
FROZEN = Unused("reward_model.update is none", lambda run: run.config.reward_model.update == "none")
MINIMUM_RETURN = Unused("algorithm.return_method is min", lambda run: run.config.algorithm.return_method == "min")
FIXED_BATCHES = Unused("reward_model.micro_batch_size is set", lambda run: run.config.reward_model.micro_batch_size)
NO_BEST_OF_N = Instead(EVAL, "`eval` reads a reward model only to score its responses, with eval.n above 1")
FROM_MODEL_PATH = Instead(TRAIN_PRM, "`train-prm` starts from model.path")


class RewardModelConfig(OptimizerConfig):
    USAGE = (TRAIN, NO_REWARD_MODEL, NO_BEST_OF_N, NOT_IN_TRAIN_PRM)
    INHERITED_USAGE = (NO_IMPLICIT_MODEL, FROZEN)

    path: Annotated[str | None, TRAIN | SCORE_WITH_MODEL, BY_FUNCTION, Misleads(TRAIN_PRM), FROM_MODEL_PATH, FREE] = (
        None
    )
    """PURE: the step PRM. PRIME: the reward model's first weights, or null for the policy's. `distill`: the
    teacher."""
    ref_path: Annotated[str | None, TRAIN | SCORE_WITH_MODEL, NO_IMPLICIT_MODEL, FREE] = None
    """PRIME and `score`: the model that the implicit reward model is compared with. null: `model.path`, or in `score`
    the one that it was trained against."""
    function: Annotated[str | None, or_own(), TRAIN | SCORE, FIXED] = None
    """PURE and `score`: your own function that scores each step, in place of a PRM."""
    function_concurrency: Annotated[PositiveInt, TRAIN | SCORE, NO_STEP_FUNCTION, FREE] = 32
    """Calls of `function` that each rank makes at a time: in threads, or on an event loop if it is async. 1 keeps a
    function that is not thread-safe in the main thread."""
    parallel: Annotated[ParallelConfig | None, TRAIN | SCORE_WITH_MODEL, NO_PRM, FREE] = None
    """PURE and `score`: the PRM's own layout, with the keys of `parallel`. null: the run's."""
    grad_clip: Annotated[PositiveFloat, NO_IMPLICIT_MODEL, FROZEN, FREE] = 10.0
    """The largest global gradient norm."""
    prompts_per_update: Annotated[PositiveInt | None, NO_IMPLICIT_MODEL, FROZEN, FREE] = None
    """PRIME: prompts in one optimizer update. null: one update a step."""
    epochs: Annotated[int, NO_IMPLICIT_MODEL, FROZEN, FREE] = Field(default=1, ge=1, le=1000)
    """PRIME: passes of the reward model over a step's responses."""
    update: Annotated[Literal["before", "after", "reverse", "none"], NO_IMPLICIT_MODEL, FIXED] = "before"
    """PRIME: when the reward model is updated, relative to scoring."""
    loss_type: Annotated[Literal["ce", "dpo"], NO_IMPLICIT_MODEL, FROZEN, FIXED] = "ce"
    """PRIME: the reward model's loss. The default under `update: reverse` is `dpo`."""
    beta_train: Annotated[PositiveFloat, TRAIN | SCORE_WITH_MODEL, NO_IMPLICIT_MODEL, FIXED] = 0.05
    """PRIME: the scale of the log-ratio."""
    prime_granularity: Annotated[Literal["token", "whole"], NO_IMPLICIT_MODEL, FIXED] = "token"
    """PRIME: a reward on every token, or their sum on the last one."""
    prime_norm: Annotated[Literal["batch_norm", "none"], NO_IMPLICIT_MODEL, FIXED] = "batch_norm"
    """PRIME: divide by the batch's largest absolute return."""
    credit_assignment: Annotated[
        PositiveFloat | Literal["strict min-form", "sum", "gamma-decay"], NO_STEP_SCORES, MINIMUM_RETURN, FIXED
    ] = 0.1
    """PURE: the temperature of the min-form weighting, or a named mode. `sum` leaves the scores unweighted."""
    format: Annotated[
        Literal["auto", "separator", "skywork", "math_shepherd", "rlhflow", "implicit"], READS_STEPS, NO_PRM, FREE
    ] = "auto"
    """PURE, `score` and `train-prm`: how the PRM reads steps and gives their scores. `auto` follows the model.
    `implicit` makes `score` take a language model for an implicit reward model."""
    step_separator: Annotated[str, READS_STEPS, NO_PRM, FREE] = Field(default="\n", min_length=1)
    """PURE and `train-prm`: follows each step in the PRM's input. Unless set, the one that the PRM was trained
    with, if that is known."""
    prompt: Annotated[Literal["rendered", "question", "chat"], READS_STEPS, NO_PRM, FREE] = "rendered"
    """PURE and `train-prm`: the PRM reads the prompt rendered as for a policy, the plain question, or the question
    in its own chat template. Unless set, as the PRM was trained, if that is known."""
    max_length: Annotated[PositiveInt | None, READS_STEPS, NO_PRM, FREE] = None
    """PURE and `train-prm`: the most tokens that the PRM reads at once. Longer solutions are read in windows.
    null: its context length."""
    max_tokens_per_micro_batch: Annotated[PositiveInt | None, TRAIN | SCORE_WITH_MODEL, NO_PRM, FIXED_BATCHES, FREE] = (
        None
    )
    """PURE: the PRM's token budget. null: the actor's."""
    micro_batch_size: Annotated[PositiveInt | None, TRAIN | SCORE_WITH_MODEL, NO_PRM, FREE] = None
    """PURE: a fixed number of responses a micro-batch, in place of the token budget."""


class PrmTrainingConfig(OptimizerConfig):
    USAGE = (TRAIN_PRM, Misleads(SFT), NOT_IN_SFT)

    solutions_per_step: Annotated[PositiveInt, FREE] = 64
    """Labelled solutions in one update."""
    max_tokens_per_micro_batch: Annotated[PositiveInt, FREE] = 8192
    """The token budget of a pack."""
    head_steps: Annotated[NonNegativeInt, FIXED] = 100
    """The first steps of the run train the head alone."""
    head_lr: Annotated[PositiveFloat, FREE] = 1e-4
    """The learning rate of those steps. `lr` and its schedule apply to the rest."""
