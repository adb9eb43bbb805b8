"""Worked cases. Their outputs come from the authors' implementations; `compute_return`'s from its definition."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from prime_megatron import algorithms
from prime_megatron.algorithms.prime import pair_accuracy


def cases(name):
    def tensors(case):
        return {key: torch.tensor(value) if isinstance(value, list) else value for key, value in case.items()}

    loaded = json.loads((Path(__file__).parent / "cases" / f"{name}.json").read_text())
    return [(tensors({k: v for k, v in case.items() if k != "expected"}), case["expected"]) for case in loaded]


def assert_matches(actual, expected):
    torch.testing.assert_close(actual, torch.tensor(expected), atol=1e-5, rtol=0)


FUNCTIONS = {
    "agg_loss": algorithms.agg_loss,
    "kl_penalty": algorithms.kl_penalty,
    "compute_return": algorithms.compute_return,
    "pure_step_scores": algorithms.compute_step_scores,
    "pure_advantage": algorithms.compute_pure_advantage,
    "grpo_advantage": algorithms.compute_grpo_advantage,
}


@pytest.mark.parametrize(("name", "inputs", "expected"), [(name, *case) for name in FUNCTIONS for case in cases(name)])
def test_functions_with_one_result(name, inputs, expected):
    assert_matches(FUNCTIONS[name](**inputs), expected)


@pytest.mark.parametrize("as_config", [dict, lambda values: SimpleNamespace(**values)])
@pytest.mark.parametrize(("inputs", "expected"), cases("policy_loss"))
def test_policy_loss(inputs, expected, as_config):
    log_prob = inputs["log_prob"].clone().requires_grad_()
    results = algorithms.compute_policy_loss_vanilla(
        **inputs | {"log_prob": log_prob, "config": as_config(inputs["config"])}
    )
    for name, result in zip(["pg_loss", "pg_clipfrac", "ppo_kl", "pg_clipfrac_lower"], results, strict=True):
        assert_matches(result.detach(), expected[name])
    assert_matches(torch.autograd.grad(results[0], log_prob)[0], expected["grad_log_prob"])


@pytest.mark.parametrize(("inputs", "expected"), cases("prime_rewards"))
def test_implicit_rewards(inputs, expected):
    for norm, rewards in expected.items():
        assert_matches(algorithms.compute_implicit_rewards(**inputs, norm=norm), rewards)


@pytest.mark.parametrize(("inputs", "expected"), cases("prime_rm_loss"))
def test_reward_model_losses(inputs, expected):
    for loss_type in ("ce", "dpo"):
        assert_matches(algorithms.compute_rm_loss(**inputs, loss_type=loss_type), expected[loss_type])
    q_sums = (inputs["q"] * inputs["response_mask"]).sum(1)
    assert_matches(pair_accuracy(q_sums, inputs["acc"], inputs["n"]), expected["pair_accuracy"])


@pytest.mark.parametrize(("inputs", "expected"), cases("prime_advantage"))
def test_rloo_advantage(inputs, expected):
    advantages, returns = algorithms.compute_rloo_advantage(**inputs)
    assert_matches(advantages, expected["advantages"])
    assert_matches(returns, expected["returns"])
