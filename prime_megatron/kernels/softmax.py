"""A softmax over a vocabulary that is seen one part at a time.

With z = scale * logits and d = z - max z, a part's *summary* is, by row: max z, the sum of exp d, and the sum of
d exp d (0 when nobody wants the entropy). It is fp32 [3, M].
"""

import torch
import torch.distributed as dist
from torch import Tensor

# Stands for the logit of something impossible. Unlike -inf it can be subtracted from itself and multiplied by 0.
IMPOSSIBLE = -1e30


def summarise(logits: Tensor, scale: float, entropy: bool) -> Tensor:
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


def empty_summary(rows: int, device: torch.device) -> Tensor:
    summary = torch.zeros(3, rows, dtype=torch.float32, device=device)
    summary[0] = IMPOSSIBLE
    return summary


def merge(summaries: Tensor) -> Tensor:
    """[parts, 3, M] -> the summary of their union."""
    peaks, masses, moments = summaries.unbind(1)
    peak = peaks.amax(0)
    shift = peaks - peak
    share = shift.exp()
    return torch.stack([peak, (masses * share).sum(0), ((moments + masses * shift) * share).sum(0)])


def log_total_and_entropy(summary: Tensor) -> tuple[Tensor, Tensor]:
    peak, mass, moment = summary
    return peak + mass.log(), mass.log() - moment / mass


def from_every_rank(mine: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """[...] -> [ranks, ...]"""
    if group is None or mine.numel() == 0:
        return mine[None]
    everyone = mine.new_empty(group.size(), *mine.shape)
    dist.all_gather(list(everyone), mine, group=group)
    return everyone
