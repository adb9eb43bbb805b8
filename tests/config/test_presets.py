import math
import os
import subprocess
import sys

import pytest

from prime_megatron.config import load_config
from tests.faults import fault, touch
from tests.jobs import train
from tests.presets import RANKS, assert_same_run, make_inputs, smaller
from tests.toy import read_metrics, train_toy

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


@pytest.mark.parametrize("name", [*PAPERS, "prime_7b_lora", "dapo_30b_a3b", "prime_qwen3_5_4b"])
def test_plans_offline_without_torch_and_fits(name, tmp_path):
    script = f"import sys, prime_megatron.cli as cli; sys.exit(cli.main(['plan', {name!r}]) or 'torch' in sys.modules)"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    cluster = load_config(name).cluster
    assert f"on {cluster.nodes * cluster.gpus_per_node} × H100" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("Fits")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return make_inputs(tmp_path_factory.mktemp("presets"))


FEWER_THAN_RANKS = {"prompts": 1, "n": 3}


def stop_and_resume(name, run, settings):
    stop = [fault("policy_update", 2, touch, run / "STOP")]
    first = train(name, run, *settings, ranks=RANKS[name], faults=stop).wait()
    layout = load_config(name).parallel
    assert f"On {RANKS[name]} × CPU (tensor {layout.tensor}, pipeline {layout.pipeline}," in first.text
    assert "Stopped after step 2" in first.text
    assert "Continuing from the checkpoint of step 2" in train(name, run, *settings, ranks=RANKS[name]).wait().text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("prime_7b", {}), ("prime_7b", FEWER_THAN_RANKS), ("pure_7b", FEWER_THAN_RANKS)],
)
def test_its_own_layout_stops_resumes_and_equals_one_rank(inputs, tmp_path, name, sizes):
    settings = [*smaller(name, inputs, **sizes), "model.dtype=float32"]
    stop_and_resume(name, tmp_path / "run", settings)
    train(name, tmp_path / "alone", *settings, "parallel={tensor: 1, pipeline: 1}").wait()
    assert_same_run(tmp_path / "run", tmp_path / "alone")
    metrics = read_metrics(tmp_path / "run")[1:]
    assert not any(record["reward/errors"] for record in metrics)
    if name == "prime_7b" and not sizes:
        assert any(record.get("reward/acc/apps") for record in metrics)


@pytest.mark.parametrize("name", PAPERS)
def test_runs_on_one_rank(inputs, tmp_path, name):
    settings = [*smaller(name, inputs, prompts=3), "parallel={tensor: 1, pipeline: 1}", "run.total_steps=2"]
    before, *steps = read_metrics(train_toy(name, tmp_path, *settings))
    assert "val/acc" in before and "val/acc" in steps[-1]
    own = {"prime_7b": "rm/loss", "pure_7b": "prm/score", "dapo_32b": "reward/overlong_penalty"}[name]
    assert [record["actor/grad_norm"] > 0 and math.isfinite(record[own]) for record in steps] == [True, True]
