"""Reinforcement learning with process rewards on Megatron-Core."""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# Loaded on first use, so that the command line answers without importing torch.
_HOMES = {
    "CreditBatch": "credit.batch",
    "Rows": "credit.models",
    "CreditSource": "credit.source",
    "LanguageModel": "credit.models",
    "StepModel": "credit.models",
    "ValueModel": "credit.models",
    "DataProto": "data.proto",
    "DAPORewardManager": "rewards.manager",
    "ProcessRewardModelWorker": "workers.process_reward",
    "Recipe": "recipes",
    "UserError": "errors",
    "parse_tool_calls": "data.tool_calls",
    "train": "cli.api",
}
__all__ = [
    "CreditBatch",
    "CreditSource",
    "DAPORewardManager",
    "DataProto",
    "LanguageModel",
    "ProcessRewardModelWorker",
    "Recipe",
    "Rows",
    "StepModel",
    "UserError",
    "ValueModel",
    "parse_tool_calls",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
