"""The worked examples of docs/algorithms.md."""

import pytest
import torch

from prime_megatron.algorithms import compute_implicit_rewards, compute_return
from prime_megatron.algorithms.pure import min_form_weights


def test_primes_two_tokens():
    q = (torch.tensor([[0.4, 0.25, 1.0]]) / torch.tensor([[0.2, 0.5, 1.0]])).log()
    rewards = compute_implicit_rewards(q, torch.ones(1, 3), beta=0.05, norm="none")
    assert rewards[0].tolist() == pytest.approx([0.035, -0.035, 0], abs=5e-4)


def test_min_form_blames_the_steps_up_to_the_worst():
    scores = torch.tensor([[0.9, 0.8, -0.7, 0.9], [0.9, 0.9, 0, 0]])
    steps = scores != 0
    returns = compute_return(scores * min_form_weights(scores, steps, temperature=0.1), steps)
    assert returns[0].tolist() == pytest.approx([-0.7, -0.7, -0.7, 0], abs=1e-3)
    assert returns[1, 0].item() == pytest.approx(0.9)
