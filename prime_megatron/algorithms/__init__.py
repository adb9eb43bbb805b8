"""The maths, as plain functions on padded [rows, tokens] tensors. A group is `n` consecutive rows."""

from prime_megatron.algorithms.grpo import compute_grpo_advantage
from prime_megatron.algorithms.policy_loss import agg_loss, compute_policy_loss_vanilla, kl_penalty
from prime_megatron.algorithms.prime import compute_implicit_rewards, compute_rloo_advantage, compute_rm_loss
from prime_megatron.algorithms.pure import compute_pure_advantage, compute_step_scores
from prime_megatron.algorithms.returns import compute_return

__all__ = [
    "agg_loss",
    "compute_grpo_advantage",
    "compute_implicit_rewards",
    "compute_policy_loss_vanilla",
    "compute_pure_advantage",
    "compute_return",
    "compute_rloo_advantage",
    "compute_rm_loss",
    "compute_step_scores",
    "kl_penalty",
]
