"""The chunked head around TransformerEngine's fused cross-entropy.

That kernel wants whole rows of a rank's vocabulary shard, so here the tokens are chunked. It knows nothing of
temperature, padding or entropy: the first two are put into its logits, and the last is computed beside it.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformer_engine.pytorch.cross_entropy import CrossEntropyFunction

from prime_megatron.kernels import softmax
from prime_megatron.kernels.triton.softmax import differentiate, summarise

_CHUNK_ENTRIES = 1 << 26


def _chunks(tokens: int, weight: Tensor) -> list[slice]:
    height = max(_CHUNK_ENTRIES // len(weight), 1)
    return [slice(start, start + height) for start in range(0, tokens, height)]


def _logits(hidden: Tensor, weight: Tensor, real_rows: int, scale: float) -> Tensor:
    logits = (hidden @ weight.T).float().mul_(scale)
    logits[:, real_rows:] = softmax.IMPOSSIBLE  # -inf would give NaN where a block or a shard is all padding
    return logits


def _log_probs(logits: Tensor, targets: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    # No label smoothing, no reduction, no ignored id; the backward pass overwrites the logits.
    return -CrossEntropyFunction.apply(logits[None], targets[None], 0.0, False, group, -100, True)[0]


class CrossEntropyHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        real_rows: int,
        scale: float,
        group: dist.ProcessGroup | None,
        entropy: str,
    ) -> tuple[Tensor, Tensor]:
        targets = targets.long()
        log_probs = torch.empty_like(targets, dtype=torch.float32)
        summary = softmax.empty_summary(len(hidden), hidden.device)
        for chunk in _chunks(len(hidden), weight):
            logits = _logits(hidden[chunk], weight, real_rows, scale)
            log_probs[chunk] = _log_probs(logits, targets[chunk], group)
            if entropy != "none" and real_rows:
                summary[:, chunk] = summarise(logits, 1.0, True)
        if entropy != "none":
            summary = softmax.merge(softmax.from_every_rank(summary, group))
        log_total, entropies = softmax.log_total_and_entropy(summary)
        ctx.save_for_backward(hidden, weight, targets, log_total, entropies)
        ctx.real_rows, ctx.scale, ctx.group, ctx.entropy = real_rows, scale, group, entropy
        if entropy != "gradient":
            ctx.mark_non_differentiable(entropies)
        return log_probs, entropies

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor, grad_entropies: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, log_total, entropies = ctx.saved_tensors
        grad_hidden, grad_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for chunk in _chunks(len(hidden), weight):
            logits = _logits(hidden[chunk], weight, ctx.real_rows, ctx.scale)
            from_entropy = None
            if ctx.entropy == "gradient":
                from_entropy, slope = logits.clone(), -ctx.scale * grad_entropies[chunk]
                differentiate(from_entropy, 1.0, log_total[chunk], slope * entropies[chunk], slope)
            with torch.enable_grad():
                log_probs = _log_probs(logits.requires_grad_(), targets[chunk], ctx.group)
            (grad,) = torch.autograd.grad(log_probs, logits, ctx.scale * grad_log_probs[chunk])
            grad = (grad if from_entropy is None else grad.add_(from_entropy)).to(hidden.dtype)
            grad_hidden[chunk] = grad @ weight
            grad_weight += grad.T @ hidden[chunk]
        return grad_hidden, grad_weight.to(weight.dtype), *[None] * 5
