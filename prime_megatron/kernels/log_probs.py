"""Token log-probs and entropy from hidden states, without a [tokens, vocabulary] tensor.

Logits exist one *panel* at a time: every token, against a slice of this rank's vocabulary. Slicing the vocabulary
and not the tokens makes each row of the weight gradient one matrix product, so nothing is summed in 16 bits.
A backend supplies the two things done to a panel: `summarise` and `differentiate`.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

_PANEL_ENTRIES = {"cpu": 1 << 21, "cuda": 1 << 27}
# Panels up to this size in all wait for the backward pass; the rest are computed again.
_KEPT_BYTES = 128 << 20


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
    keep = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    log_probs, entropies = _PanelHead.apply(
        hidden, weight, targets - first, real_rows, 1 / temperature, group, backend, entropy, keep
    )
    return log_probs, None if entropy == "none" else entropies


def summarise(logits: Tensor, scale: float, entropy: bool) -> Tensor:
    """With z = scale * logits and d = z - max z, by row: max z, sum of exp d, and sum of d exp d (or 0). [3, M]"""
    scaled = logits.float() * scale
    peak = scaled.amax(-1)
    shifted = scaled - peak[:, None]
    mass = shifted.exp()
    return torch.stack([peak, mass.sum(-1), (mass * shifted).sum(-1) if entropy else torch.zeros_like(peak)])


def differentiate(logits: Tensor, scale: float, log_total: Tensor, offset: Tensor, slope: Tensor | None) -> None:
    """Overwrites `logits` with p * (offset + slope * log p), where log p = scale * logits - log_total."""
    log_p = logits.float() * scale - log_total[:, None]
    factor = offset[:, None] if slope is None else offset[:, None] + slope[:, None] * log_p
    logits.copy_(log_p.exp() * factor)


def _panel_kernels(backend: str) -> tuple[Callable[..., Tensor], Callable[..., None]]:
    return summarise, differentiate


def _panels(hidden: Tensor, real_rows: int) -> list[slice]:
    width = max(_PANEL_ENTRIES[hidden.device.type] // max(len(hidden), 1) // 256, 1) * 256
    return [slice(start, min(start + width, real_rows)) for start in range(0, real_rows if len(hidden) else 0, width)]


def _locate(targets: Tensor, panel: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the panel (any valid one when it is elsewhere) [M, 1], and whether it is there [M]."""
    nearest = targets.clamp(panel.start, panel.stop - 1)
    return (nearest - panel.start)[:, None], nearest == targets


def _merge(summaries: Tensor) -> Tensor:
    """Summaries of disjoint parts of the vocabulary [parts, 3, M] -> the summary of their union."""
    peaks, masses, moments = summaries.unbind(1)
    peak = peaks.amax(0)
    shift = peaks - peak
    return torch.stack([peak, (masses * shift.exp()).sum(0), ((moments + masses * shift) * shift.exp()).sum(0)])


class _PanelHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        real_rows: int,
        scale: float,
        group: dist.ProcessGroup | None,
        backend: str,
        entropy: str,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        summarise_panel, ctx.differentiate = _panel_kernels(backend)
        ctx.kept, room = {}, _KEPT_BYTES if keep else 0
        nothing = hidden.new_zeros(3, len(hidden), dtype=torch.float32)  # all that a shard of pure padding has
        nothing[0] = -1e30
        summary, picked = nothing, torch.zeros_like(nothing[0])
        for panel in _panels(hidden, real_rows):
            logits = hidden @ weight[panel].T
            summary = _merge(torch.stack([summary, summarise_panel(logits, scale, entropy != "none")]))
            columns, here = _locate(targets, panel)
            picked = torch.where(here, logits.gather(1, columns)[:, 0], picked)
            if (room := room - logits.nbytes) >= 0:
                ctx.kept[panel.start] = logits
        if group is not None and len(hidden):
            mine = torch.cat([summary, picked[None]])
            ranks = mine.new_empty(group.size(), *mine.shape)
            dist.all_gather_into_tensor(ranks.view(-1), mine.view(-1), group=group)
            summary, picked = _merge(ranks[:, :3]), ranks[:, 3].sum(0)
        peak, mass, moment = summary
        log_probs, entropies = picked * scale - peak - mass.log(), mass.log() - moment / mass
        ctx.save_for_backward(hidden, weight, targets, peak + mass.log(), log_probs, entropies)
        ctx.real_rows, ctx.scale, ctx.entropy = real_rows, scale, entropy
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
        at_target = at_target.to(hidden.dtype)[:, None]
        grad_hidden, grad_weight = torch.zeros_like(hidden, dtype=torch.float32), torch.empty_like(weight)
        grad_weight[ctx.real_rows if len(hidden) else 0 :] = 0
        for panel in _panels(hidden, ctx.real_rows):
            grad = ctx.kept.pop(panel.start) if panel.start in ctx.kept else hidden @ weight[panel].T
            ctx.differentiate(grad, ctx.scale, log_total, offset, slope)
            columns, here = _locate(targets, panel)
            grad.scatter_(1, columns, torch.where(here[:, None], at_target, grad.gather(1, columns)))
            grad_hidden += grad @ weight[panel]
            torch.mm(grad.T, hidden, out=grad_weight[panel])
        return grad_hidden.to(hidden.dtype), grad_weight, *[None] * 7
