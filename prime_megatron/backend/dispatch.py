"""Megatron's token dispatcher for a layer of experts, with sums that come out the same every time.

Megatron adds up a token's experts, and their gradients, with atomic adds. In bfloat16 each add rounds, and on a GPU
their order varies. Two equal models would then disagree, and PRIME would scale that noise up to a full reward.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor


class _SumCopies(torch.autograd.Function):
    """[copies, hidden size] -> [tokens, hidden size]. Each sum is taken in float32, in the order of the experts."""

    @staticmethod
    def forward(ctx: Any, copies: Tensor, token_of_copy: Tensor, copies_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(token_of_copy)
        return F.embedding_bag(copies_of_token, copies.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class _LinkCopies(torch.autograd.Function):
    """Makes `copies`, which were taken from `tokens` outside autograd, pass their summed gradients back to them."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, copies: Tensor, copies_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(copies_of_token)
        return copies.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (copies_of_token,) = ctx.saved_tensors
        return F.embedding_bag(copies_of_token, grad.contiguous(), mode="sum")[:, None], None, None


class OrderedDispatcher(MoEAlltoAllTokenDispatcher):
    reversed_local_input_permutation_mapping: Any
    """Megatron's name for the token that each copy is of."""

    def dispatch_preprocess(self, hidden: Tensor, routing_map: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """Copy each token of `hidden`, [tokens, 1, hidden size], once for each of its experts."""
        copies, weights = super().dispatch_preprocess(hidden.detach(), routing_map, probs)
        token_of_copy = self.reversed_local_input_permutation_mapping
        self._copies_of_token: Tensor | None = token_of_copy.argsort(stable=True).view(len(hidden), -1)
        return _LinkCopies.apply(hidden, copies, self._copies_of_token), weights

    def combine_postprocess(self, copies: Tensor) -> Tensor:
        summed = _SumCopies.apply(copies, self.reversed_local_input_permutation_mapping, self._copies_of_token)
        # Kept until the layer's next pass, `probs` would keep its graph alive, and with it the layer's activations.
        self.probs = self.routing_map = self.reversed_local_input_permutation_mapping = self._copies_of_token = None
        return summed[:, None]
