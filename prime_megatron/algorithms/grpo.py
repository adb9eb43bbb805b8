"""The advantage of GRPO and DAPO."""

from torch import Tensor

from prime_megatron.algorithms.common import by_group, masked


def compute_grpo_advantage(scores: Tensor, response_mask: Tensor, n: int, *, divide_by_std: bool = True) -> Tensor:
    """Give each token its row's score less the group's mean, in standard deviations unless `divide_by_std` is off."""
    groups = by_group(scores.double(), n)
    # Relative to the first score, a group of equal ones is exactly 0, where their rounded mean would not be.
    groups = groups - groups[:, :1]
    scale = groups.std(1, keepdim=True) + 1e-6 if divide_by_std else 1
    return masked(((groups - groups.mean(1, keepdim=True)) / scale).reshape(-1, 1).float(), response_mask)
