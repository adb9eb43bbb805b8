import math

import pytest
import torch
import torch.nn.functional as F

from prime_megatron import algorithms as alg
from prime_megatron.algorithms.prime import dpo_targets, pair_accuracy

LENGTHS = torch.tensor([5, 1, 3, 4])
MASK = torch.arange(5) < LENGTHS[:, None]
VALUES = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))
ACC = torch.tensor([1.0, 0.0, 0.0, 1.0])

ON_A_PADDED_BATCH = {
    "return": lambda x, mask: alg.compute_return(x, mask, gamma=0.9),
    "min": lambda x, mask: alg.compute_return(x, mask, "min"),
    "implicit": lambda x, mask: alg.compute_implicit_rewards(x, mask, 0.05),
    "rloo": lambda x, mask: alg.compute_rloo_advantage(x, ACC, 2, None, mask)[0],
    "pure": lambda x, mask: alg.compute_pure_advantage(x, mask, 2, 5),
    "grpo": lambda x, mask: alg.compute_grpo_advantage(ACC, mask, 2),
}


@pytest.mark.parametrize("function", ON_A_PADDED_BATCH.values(), ids=ON_A_PADDED_BATCH)
def test_padding_takes_no_part_and_stays_zero(function):
    wide_mask = F.pad(MASK, (0, 3)).long()
    wide = F.pad(VALUES, (0, 3)).masked_fill(wide_mask == 0, math.nan)
    before = wide.clone()
    result = function(wide, wide_mask)
    torch.testing.assert_close(result[:, :5], function(VALUES, MASK))
    assert not result[wide_mask == 0].any()
    torch.testing.assert_close(wide, before, equal_nan=True)


def test_token_mean_weighs_tokens_not_responses():
    mask = torch.arange(9) < torch.tensor([[1], [9]])
    assert alg.agg_loss(torch.tensor([[1.0], [0.0]]).expand(2, 9), mask, "token-mean") == pytest.approx(0.1)


@pytest.mark.parametrize(("mode", "expected"), [("seq-mean-token-sum", 6), ("seq-mean-token-mean", 3)])
def test_a_fully_masked_row_is_left_out_of_sequence_means(mode, expected):
    assert alg.agg_loss(torch.full((2, 2), 3.0), torch.tensor([[1, 1], [0, 0]]), mode) == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda: alg.agg_loss(VALUES, MASK, "mean"),
        lambda: alg.kl_penalty(VALUES, VALUES, "full"),
        lambda: alg.compute_return(VALUES, MASK, "max"),
        lambda: alg.compute_policy_loss_vanilla(VALUES, VALUES, VALUES, MASK, config={"clip_ratio_c": 1.0}),
        lambda: alg.compute_rm_loss(VALUES, ACC, MASK, 0.05, 2, "bon"),
        lambda: alg.compute_grpo_advantage(ACC, MASK, 1),
        lambda: alg.compute_grpo_advantage(ACC, MASK, 3),
    ],
)
def test_nonsense_is_refused(call):
    with pytest.raises(ValueError):
        call()


def test_discounting_holds_over_the_longest_response():
    returns = alg.compute_return(torch.ones(1, 20480), torch.ones(1, 20480), gamma=0.9)
    torch.testing.assert_close(returns[0], (1 - 0.9 ** torch.arange(20480, 0, -1.0)) / 0.1)


def test_equal_rewards_give_exactly_no_advantage():
    scores, mask = torch.full((16,), -1.3), torch.ones(16, 3)
    assert not alg.compute_grpo_advantage(scores, mask, 16).any()
    assert not alg.compute_rloo_advantage(None, scores, 16, None, mask)[0].any()


def test_whole_granularity_is_one_reward_on_the_last_token():
    rewards = alg.compute_implicit_rewards(VALUES, MASK, 0.5, "none", granularity="whole")
    totals = 0.5 * (VALUES * MASK).sum(1)
    torch.testing.assert_close(rewards[torch.arange(4), LENGTHS - 1], totals)
    options = {"prime_granularity": "whole", "reward_gt_coef": 0, "reward_dpo_coef": 1}
    _, returns = alg.compute_rloo_advantage(rewards, ACC, 2, options, MASK)
    torch.testing.assert_close(returns, (totals - totals[[1, 0, 3, 2]])[:, None] * MASK)


def test_dpo_with_pass_rates_pushes_up_only_what_is_above_the_mean():
    signs, baselines = dpo_targets(torch.tensor([1.0, 2, 4, 1, 2, 4]), torch.tensor([0.1, 0.2, 0.3, 0.5, 0.5, 0.5]), 3)
    assert signs.tolist() == [-1, -1, 1, 1, 1, 1]
    assert baselines.tolist() == [3, 4, 1.5, 0, 0, 0]


def test_pair_accuracy_is_a_half_for_a_uniform_group():
    assert pair_accuracy(torch.tensor([2.0, 1, 5, 3]), torch.tensor([1.0, 0, 1, 1]), 2) == 0.75


def test_strict_min_form_keeps_the_earliest_worst_step_even_when_it_is_positive():
    logits = torch.tensor([[[0.0, 3], [0, -9], [0, 1], [0, 1]]])
    scores = alg.compute_step_scores(logits, torch.tensor([[1, 0, 1, 1]]), temperature=0)
    torch.testing.assert_close(scores, torch.tensor([[0, 0, math.tanh(0.5), 0]]))


def test_separators_get_no_advantage_except_on_the_last_token():
    separators = torch.zeros_like(MASK)
    separators[0, [1, 4]] = True
    advantages = alg.compute_pure_advantage(VALUES, MASK, 2, 5, separator_mask=separators)
    assert advantages[0, 1] == 0 and advantages[0, 4] != 0
    assert advantages[advantages != 0].std() == pytest.approx(1)
