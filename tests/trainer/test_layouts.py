"""Whole steps give one result, whatever the layout, the micro-batch budget, the look-ahead or the offloading."""

import json
from pathlib import Path

import pytest
import torch

from tests.ranks import on_ranks
from tests.toy import make_toy, pure, read_metrics, read_weights, train_toy
from tests.trainer.test_turn_rewards import CORRIDOR, TURN_CREDIT

pytestmark = pytest.mark.slow

EVERYTHING_OFFLOADED = [f"offload.{key}=true" for key in ("optimizer", "policy", "reference", "reward_model")]
LAYOUTS = {
    1: {
        "base": [],
        "small-packs": ["actor.max_tokens_per_micro_batch=1", "rollout.look_ahead_groups=0", "rollout.max_sequences=6"],
        "far-ahead": ["rollout.look_ahead_groups=50", "kernels.share_prompts=false", *EVERYTHING_OFFLOADED],
    },
    2: {
        "dp2": ["actor.max_tokens_per_micro_batch=50", *EVERYTHING_OFFLOADED],
        "tp2": ["parallel.tensor=2", "reward_model.micro_batch_size=5"],
        "pp2": ["parallel.pipeline=2", "actor.max_tokens_per_micro_batch=64", "rollout.look_ahead_groups=3"],
    },
    4: {"tp2pp2": ["parallel.tensor=2", "parallel.pipeline=2", "actor.max_tokens_per_micro_batch=100"]},
}


def algorithms(config):
    return {
        "prime": ["actor.prompts_per_update=3", "reward_model.prompts_per_update=2"],
        "pure": [*pure(config), "algorithm.kl_coef=0.05", "run.seed=1", "data.max_response_length=40"],
        "dapo": [
            "algorithm={name: dapo, overlong_filtering: true, overlong_buffer: {enable: true, len: 12}}",
            "actor={prompts_per_update: 2, loss_agg_mode: seq-mean-token-mean, tis_imp_ratio_cap: 2}",
        ],
        "gspo": [
            "algorithm.advantage=dr_grpo",
            "actor={loss: gspo, epochs: 2, clip_ratio_low: 0.01, clip_ratio_high: 0.01}",
        ],
        "cispo": [
            "algorithm.name=distill",
            f"reward_model.path={Path(config).parent / 'model'}",
            "actor={loss: cispo, epochs: 2}",
        ],
        "turns": [*CORRIDOR, *TURN_CREDIT],
    }


def run_layouts(config, ranks):
    for algorithm, settings in algorithms(config).items():
        for layout, overrides in LAYOUTS[int(ranks)].items():
            folder = Path(config).parent / f"{algorithm}-{layout}"
            train_toy(config, folder, "tracking.sample_groups=4", "data.val_files=[]", *settings, *overrides)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    config = make_toy(tmp_path_factory.mktemp("layouts"), num_hidden_layers=3, tie_word_embeddings=True)
    run_layouts(config, 1)
    for ranks in (2, 4):
        on_ranks(ranks, run_layouts, config, ranks)
    return config.parent


def responses(run):
    lines = [line for path in sorted(run.glob("samples/*.jsonl")) for line in path.read_text().splitlines()]
    return [response for line in lines for response in json.loads(line)["responses"]]


def change(toy, folder):
    start, end = read_weights(toy / "model"), read_weights(folder)
    return torch.cat([(end[name] - start[name]).flatten() for name in sorted(start)])


@pytest.mark.parametrize("algorithm", ["prime", "pure", "dapo"])
def test_the_base_run_exercises_the_algorithm(toy, algorithm):
    run = toy / f"{algorithm}-base"
    metrics = read_metrics(run)
    assert [record["step"] for record in metrics] == [1, 2]
    assert all(0 < record["reward/acc"] < 1 and record["rollout/logprob_gap"] < 1e-5 for record in metrics)
    assert change(toy, run / "model").norm() > 0.01
    if algorithm != "pure":
        assert sum(record["filter/drawn"] - record["filter/passed"] for record in metrics) > 0
    if algorithm != "dapo":
        assert max(abs(value) for response in responses(run) for value in response["process_rewards"]) > 0.01
    if algorithm == "pure":
        assert max(record["prm/steps_per_response"] for record in metrics) > 1


def test_the_base_run_has_turn_credit(toy):
    for record in read_metrics(toy / "turns-base"):
        assert record["credit/turns/advantage_std"] > 0.1 and record["rollout/turn_reward"]


@pytest.mark.parametrize("layout", [name for layouts in LAYOUTS.values() for name in layouts if name != "base"])
@pytest.mark.parametrize("algorithm", ["prime", "pure", "dapo", "gspo", "cispo", "turns"])
def test_same_result(toy, algorithm, layout):
    base, other = toy / f"{algorithm}-base", toy / f"{algorithm}-{layout}"
    assert len(responses(base)) == 32
    for expected, actual in zip(responses(base), responses(other), strict=True):
        assert actual["pieces"] == expected["pieces"]
        assert actual.get("turn_rewards") == expected.get("turn_rewards")
        assert actual["advantages"] == pytest.approx(expected["advantages"], abs=2e-3)
    for expected, actual in zip(read_metrics(base), read_metrics(other), strict=True):
        assert actual == pytest.approx(expected, rel=2e-4, abs=1e-5)
    for name in ("model", "reward_model") if algorithm == "prime" else ("model",):
        expected = change(toy, base / name)
        assert (change(toy, other / name) - expected).norm() < 1e-3 * expected.norm()
