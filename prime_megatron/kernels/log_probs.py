"""Token log-probs and entropy from hidden states, without a [tokens, vocabulary] tensor.

Logits exist one *panel* at a time: every token, against a slice of this rank's vocabulary. Slicing the vocabulary
and not the tokens makes each row of the weight gradient one matrix product, so nothing is summed in 16 bits.
A backend supplies the two things done to a panel: `summarise` and `differentiate` of softmax.py.
"""

from importlib import import_module
from types import ModuleType
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from prime_megatron.kernels import sizes, softmax


def token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    vocab_size: int,
    temperature: float,
    group: dist.ProcessGroup | None,
    backend: str,
    entropy: Literal["none", "value", "gradient"],
) -> tuple[Tensor, Tensor | None]:
    """log softmax(hidden @ weight.T / temperature) at `targets`, and the entropy of that distribution: fp32 [M].

    `hidden` [M, H] and `targets` [M] (global ids) are the same on every rank of `group`. `weight` is this rank's rows
    of the padded vocabulary; those from `vocab_size` on get no probability. The gradient of `hidden` is this rank's
    partial sum. With `entropy="value"` the entropy carries no gradient.
    """
    # An id outside the vocabulary would give a wrong number silently. This form does not wait for the GPU.
    torch._assert_async(((targets >= 0) & (targets < vocab_size)).all(), "a token id is outside the vocabulary")
    if group is not None and group.size() == 1:
        group = None
    first = 0 if group is None else group.rank() * len(weight)
    real_rows = min(max(vocab_size - first, 0), len(weight))
    options = real_rows, 1 / temperature, group, entropy
    if backend == "transformer_engine":
        from prime_megatron.kernels.transformer_engine.log_probs import CrossEntropyHead

        log_probs, entropies = CrossEntropyHead.apply(hidden, weight, targets, *options)
    else:
        kernels = softmax if backend == "torch" else import_module(f"{__package__}.{backend}.softmax")
        keep = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
        log_probs, entropies = _PanelHead.apply(hidden, weight, targets - first, *options, kernels, keep)
    return log_probs, None if entropy == "none" else entropies


def _panels(hidden: Tensor, real_rows: int) -> list[slice]:
    if len(hidden) == 0:
        return []
    width = max(sizes.PANEL_ENTRIES[hidden.device.type] // len(hidden) // 256, 1) * 256
    return [slice(start, min(start + width, real_rows)) for start in range(0, real_rows, width)]


def _locate(targets: Tensor, panel: slice) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Each target's place in the panel (any in its row when it is elsewhere), and whether it is there."""
    nearest = targets.clamp(panel.start, panel.stop - 1)
    return (torch.arange(len(targets), device=targets.device), nearest - panel.start), nearest == targets


class _PanelHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,  # counted from this rank's first row
        real_rows: int,
        scale: float,
        group: dist.ProcessGroup | None,
        entropy: str,
        kernels: ModuleType,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.kept, room = {}, sizes.KEPT_LOGIT_BYTES if keep else 0
        summaries = [softmax.empty_summary(len(hidden), hidden.device)]  # all that a shard of pure padding has
        picked = torch.zeros_like(targets, dtype=torch.float32)
        for panel in _panels(hidden, real_rows):
            logits = hidden @ weight[panel].T
            summaries.append(kernels.summarise(logits, scale, entropy != "none"))
            if len(summaries) == 32:  # many tokens mean many panels: their summaries must not add up
                summaries = [softmax.merge(torch.stack(summaries))]
            places, here = _locate(targets, panel)
            picked = torch.where(here, logits[places], picked)
            if (room := room - logits.nbytes) >= 0:
                ctx.kept[panel.start] = logits
        ranks = softmax.from_every_rank(torch.cat([softmax.merge(torch.stack(summaries)), picked[None]]), group)
        log_total, entropies = softmax.log_total_and_entropy(softmax.merge(ranks[:, :3]))
        log_probs = ranks[:, 3].sum(0) * scale - log_total
        ctx.save_for_backward(hidden, weight, targets, log_total, log_probs, entropies)
        ctx.real_rows, ctx.scale, ctx.entropy, ctx.kernels = real_rows, scale, entropy, kernels
        if entropy != "gradient":
            ctx.mark_non_differentiable(entropies)
        return log_probs, entropies

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor, grad_entropies: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, log_total, log_probs, entropies = ctx.saved_tensors
        # d log p[target] / dz = onehot - p, and d entropy / dz = -p * (entropy + log p).
        offset, slope = -ctx.scale * grad_log_probs, None
        at_target = offset * log_probs.expm1()  # apart, in fp32: 1 - p would cancel in 16 bits
        if ctx.entropy == "gradient":
            slope = -ctx.scale * grad_entropies
            offset = offset + slope * entropies
            at_target += slope * log_probs.exp() * (entropies + log_probs)
        at_target = at_target.to(hidden.dtype)
        grad_hidden, grad_weight = torch.zeros_like(hidden, dtype=torch.float32), None
        if ctx.needs_input_grad[1]:  # under LoRA it needs none
            grad_weight = torch.empty_like(weight)
            grad_weight[ctx.real_rows if len(hidden) else 0 :] = 0
        for panel in _panels(hidden, ctx.real_rows):
            if (grad := ctx.kept.pop(panel.start, None)) is None:
                grad = hidden @ weight[panel].T
            ctx.kernels.differentiate(grad, ctx.scale, log_total, offset, slope)
            places, here = _locate(targets, panel)
            grad[places] = torch.where(here, at_target, grad[places])  # a CPU's `scatter_` would copy the whole panel
            grad_hidden += grad @ weight[panel]
            if grad_weight is not None:
                torch.mm(grad.T, hidden, out=grad_weight[panel])
        return grad_hidden.to(hidden.dtype), grad_weight, *[None] * 7
