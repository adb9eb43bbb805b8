"""Isolation of generated code. docs/data.md says what each tier guards."""

from prime_megatron.rewards.sandbox.runner import Outcome, Sandbox
from prime_megatron.rewards.sandbox.tiers import choose_tier, describe_tier, sandbox_report

__all__ = ["Outcome", "Sandbox", "choose_tier", "describe_tier", "sandbox_report"]
