"""Min-form weights through TransformerEngine's fused scaled masked softmax, which works in 16 bits."""

import torch
from torch import Tensor

from prime_megatron.errors import RunError
from prime_megatron.kernels.sizes import round_up

_MAX_STEPS = 16384


def weigh(scores: Tensor, is_step: Tensor, temperature: float) -> Tensor:
    """scores * softmax(-scores / temperature) over each row's steps. fp32 [rows, L], and bool [rows, L]."""
    from transformer_engine.pytorch.cpp_extensions import scaled_masked_softmax_forward

    gaps, masked = softmax_inputs(scores, is_step, temperature)
    weights = scaled_masked_softmax_forward(gaps[None, None], masked[None, None], 1.0)[0, 0]
    return torch.zeros_like(scores).masked_scatter(is_step, scores[is_step] * weights[~masked])


def softmax_inputs(scores: Tensor, is_step: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each row's steps, moved to the left because a response may be longer than the kernel's rows; and the mask.

    They are measured from the worst step. That puts fp16's precision where the weight is, and keeps the largest input
    above the -10,000 that the kernel gives to masked places. They are scaled here, as it rounds its scale to fp16.
    """
    counts = is_step.sum(-1)
    most = int(counts.max())
    if most > _MAX_STEPS:
        raise RunError(
            f"A response has {most} steps; TransformerEngine takes {_MAX_STEPS}. Set kernels.step_weights=auto."
        )
    # Both sides must be multiples of 8. Under 32 columns, the kernel would want more rows than that.
    height, width = round_up(len(scores), 8), max(round_up(most, 8), 32)
    masked = is_step.new_ones(height, width)
    masked[: len(scores)] = torch.arange(width, device=scores.device) >= counts[:, None]
    worst = scores.masked_fill(~is_step, 1.0).amin(-1, keepdim=True)
    gaps = ((worst - scores)[is_step] / temperature).clamp(min=-100).half()
    return torch.zeros_like(masked, dtype=torch.float16).masked_scatter(~masked, gaps), masked
