import math
import os
import subprocess
import sys

import pytest

from prime_megatron.config import load_config
from tests.toy import make_toy, read_metrics, read_weights, train_toy

# GPUs, prompts a step, responses to each, prompt and response lengths, prompts an update, learning rate
PAPERS = {
    "prime_7b": (8, 256, 4, 1024, 3072, 64, 5e-7),
    "pure_7b": (8, 64, 8, 1024, 7168, None, 1e-6),
    "dapo_32b": (128, 512, 16, 2048, 20480, 32, 1e-6),
}


@pytest.mark.parametrize("name", PAPERS)
def test_has_the_papers_settings(name):
    config = load_config(name)
    data, actor = config.data, config.actor
    assert config.algorithm.name == name.partition("_")[0]
    assert PAPERS[name] == (
        config.cluster.nodes * config.cluster.gpus_per_node,
        data.prompts_per_step,
        config.rollout.n,
        data.max_prompt_length,
        data.max_response_length,
        actor.prompts_per_update,
        actor.lr,
    )


@pytest.mark.parametrize("name", PAPERS)
def test_plans_offline_without_torch_and_fits(name, tmp_path):
    script = f"import sys, prime_megatron.cli as cli; sys.exit(cli.main(['plan', {name!r}]) or 'torch' in sys.modules)"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"on {PAPERS[name][0]} × H100" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("Fits")


@pytest.mark.parametrize(
    ("name", "overrides", "metric"),
    [
        ("prime_7b", [], "rm/loss"),
        ("pure_7b", ["reward_model.path={folder}/prm"], "prm/score"),
        ("dapo_32b", ["algorithm.overlong_buffer.len=8"], "reward/overlong_penalty"),
    ],
)
def test_runs_two_steps_with_a_tiny_model(name, overrides, metric, tmp_path):
    make_toy(tmp_path)
    smaller = [
        "run.total_steps=2",
        "model.path={folder}/model",
        "parallel.tensor=1",
        "parallel.pipeline=1",
        "rollout.engine=embedded",
        "data.train_files={folder}/train.jsonl",
        "data.val_files={folder}/val.jsonl",
        "data.math_instruction=''",
        "data.prompts_per_step=4",
        "data.max_prompt_length=16",
        "data.max_response_length=24",
        "reward.function={folder}/reward.py:compute_score",
        "reward.workers=1",
    ]
    run = train_toy(name, tmp_path / "run", *(each.format(folder=tmp_path) for each in smaller + overrides))
    before, *steps = read_metrics(run)
    assert [record["step"] for record in steps] == [1, 2]
    assert "val/acc" in before and "val/acc" in steps[-1]
    for record in steps:
        assert record["actor/grad_norm"] > 0 and math.isfinite(record[metric])
    assert read_weights(run / "model").keys() == read_weights(tmp_path / "model").keys()
