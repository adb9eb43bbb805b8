"""What an algorithm declares. A recipe imports torch only when it computes, so `plan` can read it."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

from prime_megatron.credit.implicit import Implicit
from prime_megatron.credit.prm import StepPrm
from prime_megatron.credit.source import RewardSource
from prime_megatron.credit.teacher import Teacher

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.settings.algorithm import AlgorithmConfig
    from prime_megatron.settings.reward_model import RewardModelConfig

_SOURCES: Mapping[str, type[Implicit | StepPrm | Teacher]] = {"implicit": Implicit, "step": StepPrm, "teacher": Teacher}
F = TypeVar("F", bound=Callable[..., Any])


def groupwise(*, whitened: bool) -> Callable[[F], F]:
    """Marks advantages that depend on a row's own group alone, so that a few groups at a time can be padded.

    If `whitened`, the trainer whitens them over the whole step afterwards.
    """

    def mark(function: F) -> F:
        vars(function)["whitened"] = whitened
        return function

    return mark


class Recipe:
    """An algorithm: the subclass that `algorithm.name` names. As it stands, it is GRPO."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Config values, by dotted key or in sections, on top of those of the base classes. The user's own keys win."""
    reward_model: ClassVar[Literal["implicit", "step", "teacher"] | None] = None
    """Where `process_rewards` come from: PRIME's reward model, PURE's step scores, or a frozen teacher."""
    outcome: ClassVar[Literal["acc", "score"]] = "score"
    """What `algorithm.outcome: null` means."""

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
        if self.reward_model is None or (self.reward_model == "step" and not self.algorithm.process_reward_coef):
            return None
        kind, settings = _SOURCES[self.reward_model], self.reward_model_config
        return kind(**{key: getattr(settings, key) for key in kind.OPTIONS if key in settings.model_fields_set})

    def conflicts(self) -> Iterable[str]:
        """A message for each setting that this algorithm cannot work with."""
        return ()

    @property
    def outcome_weight(self) -> float:
        """Of the outcome against the process rewards, when `algorithm.advantage` names another estimator for it."""
        return 1.0

    @groupwise(whitened=False)
    def _group_normalised(self, scores: "Tensor", mask: "Tensor", n: int) -> "Tensor":
        from prime_megatron.algorithms import compute_grpo_advantage

        return compute_grpo_advantage(scores, mask, n)

    advantages: Callable[..., "Tensor"] = _group_normalised
    """[rows, tokens], from those of `scores`, `acc`, `process_rewards`, `mask` and `n` that it declares."""
