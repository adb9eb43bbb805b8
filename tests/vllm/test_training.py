"""PRIME through the command line, with vLLM beside Megatron in each process."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from prime_megatron.errors import RunError
from prime_megatron.rollout.engines.interface import Response
from prime_megatron.rollout.engines.vllm.engine import with_experts
from tests.toy import REWARD, make_toy, read_metrics, read_weights
from tests.trainer import test_turn_rewards as corridor

pytestmark = pytest.mark.vllm

STEPS = 4
ENVIRONMENT = Path(__file__).parents[1] / "trainer/environments.py"
# With vLLM, timing decides which groups a stale step takes. So the environment replies whatever the model wrote.
TURNS = [f"rollout={{environment: '{ENVIRONMENT}:Tireless', max_turns: 3}}", "data.max_response_length=64"]
MAX_GAP = 1e-3
RANDOM_DELAYS = """
import random, time
score = compute_score
def compute_score(*args, **kwargs):
    time.sleep(random.choice([0, 0, 0, 0.01, 0.03, 0.15]))
    return score(*args, **kwargs)
"""
STOP_IN_THE_THIRD_STEP = """
import pathlib, time
score = compute_score
def compute_score(*args, **kwargs):
    run = pathlib.Path({run!r})
    records = (run / "metrics.jsonl").read_text().splitlines() if (run / "metrics.jsonl").exists() else []
    if len(records) == 3 and not (run / "asked").exists():
        (run / "asked").touch()
        (run / "STOP").touch()
        time.sleep(1)
    return score(*args, **kwargs)
"""
SYNC_ONLY_ONCE = """
import sys
from prime_megatron.cli import main
from prime_megatron.rollout.engines.vllm import engine as vllm_engine

load = vllm_engine.load_weights
def load_once(*args, **kwargs):
    load(*args, **kwargs)
    vllm_engine.load_weights = lambda model, weights, shape: list(weights)
vllm_engine.load_weights = load_once
sys.exit(main())
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("runs up to four ranks in float32 on the CPU: set CUDA_VISIBLE_DEVICES=")
    return make_toy(tmp_path_factory.mktemp("toy"), hidden_size=64, head_dim=32, tie_word_embeddings=True)


def train(toy, name, *arguments, reward="", program=("-m", "prime_megatron"), status=0):
    run_dir = toy.with_name(name)
    reward_file = toy.with_name(f"{name}_reward.py")
    reward_file.write_text(REWARD + reward.format(run=str(run_dir)))
    settings = [f"run.dir={run_dir}", f"run.total_steps={STEPS}", f"reward.function={reward_file}:compute_score"]
    settings += ["algorithm.name=prime", "rollout.engine=vllm", "checkpoint.every_steps=2"]
    command = ["timeout", "--kill-after=20", "600", sys.executable, *program, "train", toy, *settings, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return run_dir, done.stdout + done.stderr


def steps(run_dir):
    return [record for record in read_metrics(run_dir) if record["step"]]


def assert_engine_follows_trainer(run_dir, trained=""):
    assert [record["step"] for record in steps(run_dir)] == list(range(1, STEPS + 1))
    start, end = read_weights(run_dir.with_name("model")), read_weights(run_dir / "model")
    assert all((end[name] - start[name]).abs().max() > 1e-3 for name in start if trained in name), (
        "a tensor did not move"
    )
    gaps = [record["rollout/logprob_gap"] for record in steps(run_dir)]
    assert max(gaps) < MAX_GAP, f"the engine fell behind: {gaps}"


@pytest.fixture(scope="module")
def one_rank(toy):
    """Independent runs of one rank each, two at a time."""

    def stop_and_resume():
        run_dir, _ = train(toy, "resumed", reward=STOP_IN_THE_THIRD_STEP)
        stopped_after = len(steps(run_dir))
        return *train(toy, "resumed"), stopped_after

    with ThreadPoolExecutor(2) as pool:
        return {
            "resumed": pool.submit(stop_and_resume),
            "unbroken": pool.submit(train, toy, "unbroken"),
            "stale": pool.submit(train, toy, "stale", program=("-c", SYNC_ONLY_ONCE), status=1),
        }


def test_one_process_trains_without_vllm_in_its_output(one_rank):
    run_dir, output = one_rank["unbroken"].result()
    assert_engine_follows_trainer(run_dir)
    assert "with the vllm engine" in output
    assert not [line for line in output.splitlines() if line.startswith(("INFO", "WARNING", "ERROR"))]


def test_without_the_sync_the_gap_stops_the_run(one_rank):
    run_dir, output = one_rank["stale"].result()
    first, second = (record["rollout/logprob_gap"] for record in steps(run_dir))
    assert first < MAX_GAP < second
    assert "Stopped after step 2, and saved. The engine's log-probs differ" in output


def test_a_run_stopped_during_rollout_resumes_with_the_same_state_and_prompts(one_rank):
    unbroken, _ = one_rank["unbroken"].result()
    resumed, output, stopped_after = one_rank["resumed"].result()
    assert stopped_after == 2
    assert "Continuing from the checkpoint of step 2" in output
    for ours, theirs in zip(steps(resumed), steps(unbroken), strict=True):
        assert ours["data/epoch"] == theirs["data/epoch"]
        assert ours == pytest.approx(theirs, abs=1e-4)
    for model in ("model", "reward_model"):
        torch.testing.assert_close(read_weights(resumed / model), read_weights(unbroken / model), atol=1e-4, rtol=0)


def test_tensor_parallel_trainer_feeds_two_whole_engines(toy):
    run_dir, _ = train(toy, "tensor", "parallel.tensor=2", "rollout.tensor_parallel=1", "--nproc", "2")
    assert_engine_follows_trainer(run_dir)


def test_pipeline_trainer_feeds_two_split_engines_and_random_delays_do_not_deadlock(toy):
    # Few places and a long look-ahead, so that groups wait, run and are aborted while the grades trickle in.
    layout = ["parallel.pipeline=2", "rollout.tensor_parallel=2", "--nproc", "4"]
    crowd = ["rollout.max_sequences=6", "rollout.look_ahead_groups=6", "data.max_response_length=48"]
    crowd.append("rollout.vllm_options.num_gpu_blocks_override=8")
    run_dir, _ = train(toy, "pipeline", *crowd, "reward.workers=2", *layout, reward=RANDOM_DELAYS)
    assert_engine_follows_trainer(run_dir)
    for record in read_metrics(run_dir, times=True)[1:]:
        assert 0 < record["rollout/kv_cache_usage"] <= record["rollout/kv_cache_peak"] <= 1


def test_experts_lora_and_yarn_reach_the_engine(tmp_path):
    sizes = {"hidden_size": 64, "head_dim": 32, "max_position_embeddings": 16}
    qwen = make_toy(tmp_path / "qwen", family="qwen3_moe", moe_intermediate_size=64, **sizes)
    mixtral = make_toy(tmp_path / "mixtral", family="mixtral", intermediate_size=32, **sizes)
    longer = ["model.config_overrides.max_position_embeddings=64", "parallel.expert=2", "rollout.tensor_parallel=2"]
    longer.append("actor.adam_eps=1e-5")  # an expert's gradient is small
    yarn = ["model.config_overrides.rope_scaling={rope_type: yarn, factor: 4}", "lora.rank=4"]
    with ThreadPoolExecutor(2) as pool:
        split, adapted = (
            pool.submit(train, qwen, "run", *longer, "--nproc", "2"),
            pool.submit(train, mixtral, "run", *yarn),
        )
    assert_engine_follows_trainer(split.result()[0], trained="down_proj")
    assert_engine_follows_trainer(adapted.result()[0], trained="self_attn")


def test_the_engines_agree_with_the_trainer_after_replies(toy):
    completing = "credit.values={source: monte_carlo, completions: 2, max_cuts: 1}"
    rewarding = [*corridor.CORRIDOR, "credit.turns={source: turns, gamma: 0.5}", "tracking.dump_rollouts=jsonl"]
    rewarding += ["algorithm.filter=none", "rollout.max_sequences=12"]
    split = [completing, *rewarding, "rollout.tensor_parallel=2", "--nproc", "2"]
    with ThreadPoolExecutor(2) as pool:
        runs = (
            pool.submit(train, toy, "turns", *split),
            pool.submit(train, toy, "stale-turns", *TURNS, "rollout.max_staleness=2"),
        )
    assert_engine_follows_trainer(runs[0].result()[0])
    first = steps(runs[0].result()[0])[0]
    assert first["rollout/completion_tokens"] > first["rollout/completions"] > 2 * 4
    assert first["credit/values/advantage_std"] > 0
    corridor.assert_follows_the_corridor(corridor.dumped(runs[0].result()[0], "*/*"))
    corridor.assert_has_turn_advantages(corridor.dumped(runs[0].result()[0], "train/*1.*"), gamma=0.5)
    assert_stale_tokens_were_trained(runs[1].result()[0])
    assert all(min(record["rollout/turns"] for record in steps(run.result()[0])) > 1 for run in runs)


def test_reported_experts_line_up_with_the_tokens():
    response, routed = Response([7, 8], [0.0, 0.0], False), np.arange(12).reshape(2, 3, 2)
    assert list(with_experts(response, routed, 6).experts) == list(range(1, 13))
    assert list(with_experts(replace(response, experts=b"\1" * 6), None, 6).experts) == [1] * 6 + [0] * 6
    assert list(with_experts(replace(response, experts=b"\1" * 6), routed[1:], 6).experts) == [1] * 6 + [*range(7, 13)]
    with pytest.raises(RunError, match="router_replay=false"):
        with_experts(response, routed[:1], 6)


def assert_stale_tokens_were_trained(run_dir):
    records = steps(run_dir)
    assert any(record.get("rollout/preemptions") == 0 for record in records)
    assert len(records) == STEPS and 1 <= max(record["rollout/staleness"] for record in records) <= 2
    assert max(record.get("rollout/logprob_gap", 0) for record in records) < MAX_GAP
    assert all(0.5 < record["rollout/effective_sample_fraction"] <= 1 + 1e-6 for record in records)


def test_partial_rollouts_and_a_split_engine_on_ranks_of_its_own(toy):
    stale = ["rollout={max_staleness: 2, max_sequences: 16}", "data.max_response_length=80"]
    apart = ["rollout={ranks: 2, tensor_parallel: 2}", "--nproc", "3"]
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(train, toy, "partial", *stale), pool.submit(train, toy, "apart", *stale, *apart)]
    for run in runs:
        assert_stale_tokens_were_trained(run.result()[0])
    # Some response was begun under one version and ended under another.
    assert any("rollout/logprob_gap" in each and each["rollout/staleness"] for each in steps(runs[0].result()[0]))


def test_doctor_tries_vllm_under_the_configs_layout(toy):
    layout = ["rollout={engine: vllm, tensor_parallel: 2}", "parallel.pipeline=2", "--nproc", "2"]
    command = ["timeout", "600", sys.executable, "-m", "prime_megatron", "doctor", toy, *layout]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"ok +PRIME steps with vLLM .*pipeline 2, data 1\), 1 engine", done.stdout)
