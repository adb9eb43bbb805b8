"""PURE's source: a step PRM or the user's function scores each step, and min-form credit weighs the scores."""

from typing import Any

from prime_megatron.credit.models import StepModel
from prime_megatron.credit.options import checked_options
from prime_megatron.credit.source import RewardSource
from prime_megatron.settings.reward_model import RewardModelConfig


class StepPrm(RewardSource):
    OPTIONS = ("path", "function", "credit_assignment", *StepModel.READING_KEYS)

    def __init__(self, **options: Any) -> None:
        self.settings = settings = checked_options(RewardModelConfig, options, self.OPTIONS)
        if not settings.function:
            reading = {key: options[key] for key in StepModel.READING_KEYS if key in options}
            self.reward_model = StepModel(settings.path, **reading)
