"""What an algorithm declares. A recipe imports torch only when it computes, so `plan` can read it."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from prime_megatron.credit.implicit import Implicit
from prime_megatron.credit.prm import StepPrm
from prime_megatron.credit.source import RewardSource
from prime_megatron.credit.teacher import Teacher

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.settings.algorithm import AlgorithmConfig
    from prime_megatron.settings.reward_model import RewardModelConfig

_SOURCES: Mapping[str, type[Implicit | StepPrm | Teacher]] = {"implicit": Implicit, "step": StepPrm, "teacher": Teacher}


class Recipe:
    """An algorithm: the subclass that `algorithm.name` names. As it stands, it is GRPO."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Config values, by dotted key or in sections, on top of those of the base classes. The user's own keys win."""
    reward_model: ClassVar[Literal["implicit", "step", "teacher"] | None] = None
    """Where `process_rewards` come from: PRIME's reward model, PURE's step scores, or a frozen teacher."""
    outcome: ClassVar[Literal["acc", "score"]] = "score"
    """What `algorithm.outcome: null` means."""
    whitens: ClassVar[bool] = False
    """Whether the result of `group_advantages` is whitened over the whole step."""

    def __init__(
        self, algorithm: "AlgorithmConfig", reward_model: "RewardModelConfig", max_response_length: int
    ) -> None:
        self.algorithm, self.reward_model_config, self.max_response_length = (
            algorithm,
            reward_model,
            max_response_length,
        )

    def source(self) -> RewardSource | None:
        """Create the source of this recipe's process rewards, from the `reward_model` section."""
        algorithm = self.algorithm
        if self.reward_model is None or algorithm.advantage == "none":
            return None
        if self.reward_model == "step" and not algorithm.process_reward_coef:
            return None
        kind, settings = _SOURCES[self.reward_model], self.reward_model_config
        options = {key: getattr(settings, key) for key in kind.OPTIONS if key in settings.model_fields_set}
        if kind is StepPrm and algorithm.return_method == "min":  # the minimum is taken of unweighted scores
            options["credit_assignment"] = "sum"
        return kind(**options)

    def conflicts(self) -> Iterable[str]:
        """Return a message for each setting that this algorithm cannot work with."""
        return ()

    @property
    def outcome_weight(self) -> float:
        """The weight of the outcome beside the process rewards, when `algorithm.advantage` names another estimator."""
        return 1.0

    @property
    def has_own_advantages(self) -> bool:
        """Whether a subclass defines `advantages`, which gets a whole step and is used as it is."""
        return type(self).advantages is not Recipe.advantages

    def _group_normalised(self, scores: "Tensor", mask: "Tensor", n: int) -> "Tensor":
        from prime_megatron.algorithms import compute_grpo_advantage

        return compute_grpo_advantage(scores, mask, n)

    advantages: Callable[..., "Tensor"] = _group_normalised
    """Your own recipe's advantages, [rows, tokens], from those arguments of `algorithm.advantage` that it declares."""
    group_advantages: Callable[..., "Tensor"] = _group_normalised
    """A built-in recipe's advantages. Each group's depend on that group alone, so a few are padded at a time."""
