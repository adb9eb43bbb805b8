"""Generalised advantage estimation, for responses that are rewarded at their end."""

import torch.nn.functional as F
from torch import Tensor

from prime_megatron.algorithms.common import last_token_mask, masked


def compute_gae(values: Tensor, scores: Tensor, mask: Tensor, lambdas: Tensor) -> Tensor:
    """Return A_t = Σ_k λ^k δ_{t+k}, [rows, tokens], from the value before each token and each row's score and λ.

    δ_t is the next token's value less this one's. After the last token, the score takes the place of a value.
    """
    following = F.pad(values[:, 1:], (0, 1)).where(~last_token_mask(mask), scores[:, None])
    advantages, horizon = masked(following - values, mask), 1
    while horizon < advantages.shape[1]:  # each round doubles the number of terms
        advantages = advantages + lambdas[:, None] ** horizon * F.pad(advantages[:, horizon:], (0, horizon))
        horizon *= 2
    return advantages


def length_adapted_lambdas(lengths: Tensor, alpha: float) -> Tensor:
    """Return 1 - 1/(αL) for each length L, and at least 0, so that credit reaches a like share of any response."""
    return (1 - 1 / (alpha * lengths)).clamp(min=0)
