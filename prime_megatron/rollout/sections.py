"""The parts of a run's config that generation reads."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from prime_megatron.settings.algorithm import AlgorithmConfig
from prime_megatron.settings.data import DataConfig
from prime_megatron.settings.reward import RewardConfig
from prime_megatron.settings.rollout import EvalConfig, RolloutConfig

if TYPE_CHECKING:
    from prime_megatron.config import Config


@dataclass(frozen=True)
class RolloutSections:
    """The sections and single keys that decide how groups are generated, graded and filtered."""

    rollout: RolloutConfig
    eval: EvalConfig
    data: DataConfig
    """The `data` section, with the run's tools declared to the chat template."""
    algorithm: AlgorithmConfig
    reward: RewardConfig
    seed: int
    dtype: str
    dumps_rollouts: bool
    """Whether every group is written to a file, so that the tokens of filtered groups are needed too."""

    @classmethod
    def of(cls, config: "Config") -> "RolloutSections":
        return cls(
            rollout=config.rollout,
            eval=config.eval,
            data=config.prompting,
            algorithm=config.algorithm,
            reward=config.reward,
            seed=config.run.seed,
            dtype=config.model.dtype,
            dumps_rollouts=bool(config.tracking.dump_rollouts),
        )
