"""The source of on-policy distillation: how much likelier a frozen teacher finds each token than the policy does."""

from prime_megatron.credit.models import LanguageModel
from prime_megatron.credit.source import RewardSource


class Teacher(RewardSource):
    OPTIONS = ("path",)

    def __init__(self, path: str | None = None) -> None:
        self.reward_model = LanguageModel(path)
