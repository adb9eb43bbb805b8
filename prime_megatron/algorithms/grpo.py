"""The advantage of GRPO and DAPO."""

from torch import Tensor

from prime_megatron.algorithms.common import by_group, masked


def group_normalised(scores: Tensor, n: int) -> Tensor:
    """[rows]: each score in standard deviations from its group's mean."""
    groups = by_group(scores.double(), n)
    # Relative to the first score, a group of equal ones is exactly 0, where their rounded mean would not be.
    groups = groups - groups[:, :1]
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).flatten().float()


def compute_grpo_advantage(scores: Tensor, response_mask: Tensor, n: int) -> Tensor:
    """Each row's normalised score, on all its tokens."""
    return masked(group_normalised(scores, n)[:, None], response_mask)
