"""How the engine's log-probs may differ from the trainer's, and what a run does about the difference."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from prime_megatron.settings.rollout import RolloutConfig

MAX_LOGPROB_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.1}
DEFAULT_IMPORTANCE_CAP = 2.0


@dataclass(frozen=True)
class EngineGap:
    """What is known in advance about an engine's log-probs. The defaults describe the embedded engine's."""

    is_other_policy: bool = False
    """Whether the engine rounds so differently from the trainer that its samples need importance weights."""
    has_fp8_cache: bool = False
    truncation: float = 0.0
    """The most that top-p or top-k add to a log-prob. vLLM reports it among the tokens that they leave."""

    @classmethod
    def of(cls, rollout: RolloutConfig, engine: str, dtype: torch.dtype) -> "EngineGap":
        if engine != "vllm":
            return cls()
        has_fp8_cache = rollout.kv_cache_dtype == "fp8"
        truncation = math.inf if rollout.top_k else -math.log(rollout.top_p)
        return cls(dtype == torch.bfloat16 or has_fp8_cache, has_fp8_cache, truncation)

    @property
    def default_cap(self) -> float | None:
        """The cap of fresh tokens' importance weights when `actor.tis_imp_ratio_cap` is unset. None: no weights."""
        return DEFAULT_IMPORTANCE_CAP if self.is_other_policy and not self.truncation else None

    @property
    def is_only_rounding(self) -> bool:
        """Whether the differences measure the rounding of the model's own dtype, and nothing else."""
        return not self.truncation and not self.has_fp8_cache

    def default_limit(self, dtype: torch.dtype) -> float:
        return MAX_LOGPROB_GAP[torch.bfloat16 if self.has_fp8_cache else dtype]

    def unexplained(self, trainer: Tensor, engine: Tensor) -> Tensor:
        """Return each token's absolute difference, less the part that top-p or top-k can account for."""
        difference = engine - trainer
        return (difference - difference.clamp(0, self.truncation)).abs()
