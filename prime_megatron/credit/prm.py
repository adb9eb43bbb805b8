"""PURE's source: a step PRM or the user's function scores each step, and min-form credit weighs the scores."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from prime_megatron.credit.models import StepModel
from prime_megatron.credit.options import checked_options
from prime_megatron.credit.source import RewardSource
from prime_megatron.credit.step_function import StepFunction
from prime_megatron.settings.reward_model import RewardModelConfig

if TYPE_CHECKING:
    from torch import Tensor

    from prime_megatron.credit.batch import CreditBatch
    from prime_megatron.data.batch import ProcessRewards


class StepPrm(RewardSource):
    """Rewards the last token of each step. Its options are the keys of `reward_model` that PURE reads."""

    OPTIONS = ("path", "function", "function_concurrency", "credit_assignment", *StepModel.READING_KEYS)

    def __init__(self, **options: Any) -> None:
        self.settings = settings = checked_options(RewardModelConfig, options, self.OPTIONS)
        if not settings.function:
            reading = {key: options[key] for key in StepModel.READING_KEYS if key in options}
            self.reward_model = StepModel(settings.path, **reading)

    def conflicts(self) -> Iterable[str]:
        if not self.settings.path and not self.settings.function:
            yield "it needs a step PRM in `path`, or a `function` that scores each step"

    @cached_property
    def function(self) -> StepFunction | None:
        """The user's function that scores steps in place of a PRM. It is imported when this is first read."""
        settings = self.settings
        return StepFunction(settings.function, settings.function_concurrency) if settings.function else None

    def rewards(self, batch: "CreditBatch") -> "ProcessRewards":
        from prime_megatron.credit.step_rewards import function_step_rewards, process_rewards

        temperature = credit_temperature(self.settings)
        if self.function:
            scored = function_step_rewards(self.function, batch, temperature)
        else:
            scored = self.reward_model.worker.step_rewards(batch.ragged, temperature)
        return process_rewards(batch.ragged, scored)

    def advantages(self, batch: "CreditBatch") -> "Tensor":
        """Return PURE's advantages for the process rewards alone."""
        from prime_megatron.algorithms import compute_pure_advantage

        process = self.rewards(batch)
        assert process.per_token is not None
        self.log(**{name.removeprefix("prm/"): value for name, value in process.metrics.items()})
        return compute_pure_advantage(
            batch.pad(process.per_token),
            batch.mask,
            batch.n,
            batch.max_response_length,
            separator_mask=batch.separators,
        )


def credit_temperature(settings: RewardModelConfig) -> float | None:
    """Return the temperature of the min-form weighting: 0 for the strict minimum, and None for no weighting."""
    mode = settings.credit_assignment
    if mode in ("sum", "gamma-decay"):
        return None
    return 0.0 if isinstance(mode, str) else mode
