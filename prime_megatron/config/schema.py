"""The config's sections, and the checks across them."""

from typing import Annotated

from pydantic import (
    Field,
)

from prime_megatron.data.environment_class import environment_traits
from prime_megatron.recipes import Recipe, find_recipe
from prime_megatron.settings.algorithm import ActorConfig, AlgorithmConfig
from prime_megatron.settings.audit import AuditConfig
from prime_megatron.settings.cluster import ClusterConfig
from prime_megatron.settings.credit import CreditConfig, SourceName
from prime_megatron.settings.data import DataConfig
from prime_megatron.settings.hooks import ARGUMENTS
from prime_megatron.settings.kernels import KernelsConfig
from prime_megatron.settings.label import LabelConfig
from prime_megatron.settings.model import LoraConfig, ModelConfig
from prime_megatron.settings.parallel import ParallelConfig
from prime_megatron.settings.reward import RewardConfig
from prime_megatron.settings.reward_model import PrmTrainingConfig, RewardModelConfig
from prime_megatron.settings.rollout import PYTHON_TOOL, EvalConfig, RolloutConfig
from prime_megatron.settings.run import CheckpointConfig, OffloadConfig, RunConfig, ScoreConfig
from prime_megatron.settings.section import Section
from prime_megatron.settings.tracking import TrackingConfig
from prime_megatron.settings.usage import FIXED, TRAIN
from prime_megatron.support.user_code import is_reference


class Config(Section):
    run: RunConfig
    model: ModelConfig
    lora: LoraConfig = LoraConfig()
    parallel: ParallelConfig = ParallelConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    eval: EvalConfig = EvalConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    actor: ActorConfig = ActorConfig()
    reward_model: RewardModelConfig = RewardModelConfig()
    credit: Annotated[dict[SourceName, CreditConfig], TRAIN, FIXED] = Field(default={})
    """Further sources of credit, each under a name of your choice. `null` drops an inherited one."""
    reward: RewardConfig = RewardConfig()
    prm_training: PrmTrainingConfig = PrmTrainingConfig()
    score: ScoreConfig = ScoreConfig()
    label: LabelConfig = LabelConfig()
    audit: AuditConfig = AuditConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    offload: OffloadConfig = OffloadConfig()
    kernels: KernelsConfig = KernelsConfig()
    tracking: TrackingConfig = TrackingConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def max_length(self) -> int:
        return self.data.max_prompt_length + self.data.max_response_length

    @property
    def prompting(self) -> DataConfig:
        """`data`, with the environment's tools declared to the chat template."""
        from prime_megatron.data.chat.template import with_tools  # with Jinja, which reading a config does not need

        if self.rollout.has_python_tool and self.rollout.tool_format != "code_block":
            return with_tools(self.data, [PYTHON_TOOL])
        return with_tools(self.data, environment_traits(self.rollout).tools)

    @property
    def needs_local_layers(self) -> str | None:
        """The key that TransformerEngine's layers do not work with, if one is set."""
        prm = self.reward_model.parallel or self.parallel
        keys = {"parallel.context": self.parallel.context > 1, "reward_model.parallel.context": prm.context > 1}
        for name, entry in self.credit.items():
            if isinstance(layout := entry.options.get("parallel"), dict):
                keys[f"credit.{name}.parallel.context"] = layout.get("context", 1) != 1
        return next((key for key, is_set in (keys | {"lora.rank": self.lora.rank > 0}).items() if is_set), None)

    @property
    def usable_kernels(self) -> KernelsConfig:
        return self.kernels.model_copy(update={"layers": "local"}) if self.needs_local_layers else self.kernels

    def needs_old_log_probs(self, prompts: int) -> bool:
        """Return whether the policy's log-probs need a pass before the update. A single update's own would do."""
        several_updates = self.actor.epochs > 1 or prompts > (self.actor.prompts_per_update or prompts)
        kl_in_reward = self.algorithm.kl_coef > 0 and self.algorithm.kl_in == "reward"
        has_teacher = self.recipe.reward_model == "teacher" and self.algorithm.advantage != "none"
        return several_updates or kl_in_reward or has_teacher

    @property
    def has_best_of_n(self) -> bool:
        """Whether `eval` ends by scoring its responses with the reward model."""
        return bool(self.reward_model.path or self.reward_model.function) and self.eval.n > 1

    @property
    def recipe(self) -> Recipe:
        return find_recipe(self.algorithm.name)(self.algorithm, self.reward_model, self.data.max_response_length)

    @property
    def own_code(self) -> dict[str, str]:
        """The keys that name a user's function or class."""
        keys = (key.split(".") for key in (*ARGUMENTS, "algorithm.name", "reward.function"))
        values = {f"{section}.{name}": getattr(getattr(self, section), name) for section, name in keys}
        values |= {f"credit.{name}.source": entry.source for name, entry in self.credit.items()}
        return {key: value for key, value in values.items() if value and is_reference(value)}

    @property
    def default_outcome(self) -> str:
        return "score" if "algorithm.advantage" in self.own_code else self.recipe.outcome

    @property
    def outcome(self) -> str:
        return self.algorithm.outcome or self.default_outcome
