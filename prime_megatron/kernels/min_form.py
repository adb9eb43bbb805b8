"""PURE's step scores: from a PRM's logits to rewards weighted towards the worst step."""

from torch import Tensor

from prime_megatron.algorithms import compute_step_scores


def step_scores(logits: Tensor, reward_mask: Tensor, temperature: float | None, *, backend: str) -> Tensor:
    """logits [rows, L, 2] -> fp32 [rows, L], 0 off `reward_mask`. Temperature None: unweighted; 0: strict min-form.

    The PRM is frozen, so the result carries no gradient.
    """
    logits, is_step = logits.detach(), reward_mask.bool()
    if is_step.numel() == 0:
        return is_step.float()
    if backend == "triton":
        from prime_megatron.kernels.triton.min_form import weighted_scores

        return weighted_scores(logits, is_step, temperature)
    if backend == "transformer_engine" and temperature:  # the other two modes have no softmax
        from prime_megatron.kernels.transformer_engine.min_form import weigh

        return weigh(compute_step_scores(logits.float(), is_step), is_step, temperature)
    return compute_step_scores(logits.float(), is_step, temperature)
