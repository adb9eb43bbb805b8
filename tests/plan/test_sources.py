"""The models of sources of credit, in the plan's text, its memory and its hours."""

import pytest

from prime_megatron.cli import main
from prime_megatron.config import load_config
from prime_megatron.plan.assumptions import Assumptions
from prime_megatron.plan.duration import step_time
from prime_megatron.plan.job import Job, gpu_named
from prime_megatron.plan.memory import checkpoint_bytes, offloaded_bytes, peaks
from tests.plan.own_source import OWN_SOURCE

GRPO = ["algorithm.name=grpo", "algorithm.kl_coef=0"]
QWEN_7B, QWEN_TABLE, SMOLLM = 7_615_616_512, 152_064 * 3_584, 134_515_008
CRITIC = QWEN_7B - QWEN_TABLE + 2 * 3_584 + 2  # two logits take the place of the vocabulary's


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN_SOURCE)
    return [*GRPO, f"credit.own.source={tmp_path}/own.py:Many", "offload.optimizer=true", "parallel.tensor=1"]


def job_of(preset, *overrides):
    return Job.create(load_config(preset, overrides), 8, gpu_named("b200"), "bfloat16", "vllm")


def seconds(job):
    return step_time(job, Assumptions.create(job.config)).seconds


def test_a_users_models_are_listed_with_their_heads_updates_and_layouts(own, capsys):
    assert main(["plan", "pure_7b", *own, "credit.own.judge_layout={pipeline: 2}", "--gpu", "b200"]) == 0
    out, err = capsys.readouterr()
    for line in (
        f"Reference: {QWEN_7B:,} parameters, frozen.",
        f"Model own.student: {SMOLLM:,} parameters, trained.",
        f"Model own.critic: {CRITIC:,} parameters, trained, with a value head.",
        f"Model own.judge: {CRITIC:,} parameters, frozen, with a step head.",
        "Updates the model own.critic 8 times, each on 16 prompts (128 responses).",
        "credit.own.parallel: tensor 1 × pipeline 2 × data 4.",
    ):
        assert f"\n  {line}\n" in out
    assert "The context of the PRM own.judge is 4,096 tokens" in err
    assert main(["plan", "pure_7b", *own, "credit.own.judge_layout={pipeline: 3}"]) == 2
    assert "credit.own.parallel.pipeline=3 does not divide 8 ranks" in capsys.readouterr().err


def test_they_count_in_memory_checkpoints_and_hours(own):
    alone, job = job_of("pure_7b", *GRPO, *own[-2:]), job_of("pure_7b", *own)
    assert checkpoint_bytes(job) - checkpoint_bytes(alone) == 12 * (SMOLLM + CRITIC)
    weights, optimizers = 2 * (QWEN_7B + SMOLLM + 2 * CRITIC), 12 * (SMOLLM + CRITIC) / 8
    assert offloaded_bytes(job) - offloaded_bytes(alone) == pytest.approx(weights + optimizers, rel=1e-3)
    assert peaks(job)["reward_update"].gradients == pytest.approx(4 * CRITIC, rel=1e-3)
    assert not {"scoring", "reward-model update"} & seconds(alone).keys()
    # Two epochs of a critic that is nearly the policy's size.
    assert 1.8 < seconds(job)["reward-model update"] / seconds(job)["policy update"] < 2.4


def test_a_built_in_source_costs_what_it_costs_as_a_recipes_own():
    entry = "credit.prime={source: implicit, lr: 1e-6, prompts_per_update: 64}"
    as_recipe, as_entry = job_of("prime_7b"), job_of("prime_7b", "algorithm.name=rloo", entry)
    assert [model.name for model in as_entry.models] == ["policy", "reference", "prime.reward_model"]
    assert peaks(as_entry) == peaks(as_recipe)
    assert seconds(as_entry)["reward-model update"] == seconds(as_recipe)["reward-model update"]


def test_monte_carlos_completions_count_in_tokens_and_hours(capsys):
    entry = "credit.mc={source: monte_carlo, completions: 4, max_cuts: 3}"
    assert main(["plan", "pure_7b", *GRPO, entry]) == 0
    # 64 groups of 8, and responses of up to 7,168 tokens.
    count = 4 * 64 * (1 + 8 * 3)
    assert f"up to {count:,} completions for Monte Carlo values, 12.5 for each response" in (
        out := capsys.readouterr().out
    )
    assert f"that is {count * 7168 // 2:,} tokens" in out
    few, many = (seconds(job_of("pure_7b", *GRPO, entry, f"credit.mc.completions={k}")) for k in (64, 128))
    assert many["completions"] == pytest.approx(2 * few["completions"], rel=0.1) and many["rollout"] == few["rollout"]
