"""PURE's step scores: from a PRM's logits to rewards weighted towards the worst step."""

from torch import Tensor

from prime_megatron.algorithms import compute_step_scores


def step_scores(logits: Tensor, reward_mask: Tensor, temperature: float | None, *, backend: str) -> Tensor:
    """logits [rows, L, 2] -> fp32 [rows, L], 0 off `reward_mask`. Temperature None: unweighted; 0: strict min-form."""
    return compute_step_scores(logits.float(), reward_mask, temperature)
