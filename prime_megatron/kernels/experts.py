"""A mixture of experts' two steps, for the trainer and the embedded engine alike: choosing, and multiplying."""

import torch
import torch.nn.functional as F
from torch import Tensor

from prime_megatron.kernels.transfer import to_device


def route(
    x: Tensor, weight: Tensor, count: int, renormalise: bool, given: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's experts and their float32 weights, both [T, count].

    `given` holds choices to replay, or -1 for a token that has none. Their weights still come from this router.
    """
    logits = F.linear(x.float(), weight.float())
    chosen = logits.topk(count).indices
    if given is not None:
        chosen = given.where(given >= 0, chosen)
    return chosen, logits.gather(1, chosen).softmax(1) if renormalise else logits.softmax(1).gather(1, chosen)


def grouped_linear(x: Tensor, weights: Tensor, counts: Tensor, *, backend: str) -> Tensor:
    """x [T, in], of which expert e of `weights` [experts, out, in] takes the next `counts[e]` rows -> [T, out]."""
    if backend == "torch" or not len(x):  # an expert without tokens still gets its gradient of 0
        return torch.cat([rows @ weight.T for rows, weight in zip(x.split(counts.tolist()), weights, strict=True)])
    _, outputs, inputs = weights.shape
    if inputs % 8 or outputs % 8:  # the kernel takes rows of whole 16-byte words
        x, weights = F.pad(x, (0, -inputs % 8)), F.pad(weights, (0, -inputs % 8, 0, -outputs % 8))
    product = F.grouped_mm(x, weights.mT, offs=to_device(counts, x.device).cumsum(0, dtype=torch.int32))
    return product[:, :outputs] if outputs % 8 else product
