"""PRIME's source: a language model learns from the outcomes, and its log-ratio to a reference is the reward."""

from typing import Any

from prime_megatron.credit.models import LanguageModel, TrainingConfig
from prime_megatron.credit.options import checked_options
from prime_megatron.credit.source import RewardSource
from prime_megatron.settings.reward_model import RewardModelConfig


class Implicit(RewardSource):
    OPTIONS = (
        *("path", "ref_path", "update", "loss_type", "beta_train", "prime_granularity", "prime_norm"),
        *TrainingConfig.model_fields,
    )

    def __init__(self, **options: Any) -> None:
        self.settings = settings = checked_options(RewardModelConfig, options, self.OPTIONS)
        training = {} if settings.update == "none" else settings.model_dump(include=set(TrainingConfig.model_fields))
        self.reward_reference = LanguageModel(settings.ref_path)
        self.reward_model = LanguageModel(settings.path, **training)
        self.reward_reference.like_policy = self.reward_model.like_policy = True
        self.learns_first = settings.update == "before"
