"""`plan` against a trace of each GPU preset at full size: its memory, and an update's collectives."""

import json
import math
import subprocess
import sys
from collections import Counter

import pytest

from prime_megatron.plan.activations import Pass
from prime_megatron.plan.state import buffer_sizes, state_bytes
from prime_megatron.plan.work import pack_traffic, update_bytes
from tests.ranks import ROOT

pytestmark = pytest.mark.gpu_paths

PRESETS = ["prime_7b", "prime_7b_lora", "pure_7b", "dapo_32b", "dapo_30b_a3b", "prime_qwen3_5_4b"]
CASES = [*PRESETS, "pure_7b algorithm.process_reward_coef=0 model.recompute_activations=true"]
GROUPS = {
    "TENSOR_MODEL_PARALLEL_GROUP": "tensor",
    "EXPERT_MODEL_PARALLEL_GROUP": "expert",
    "PIPELINE_MODEL_PARALLEL_GROUP": "pipeline",
    "DATA_PARALLEL_GROUP_WITH_CP": "data",
    "EXPERT_DATA_PARALLEL_GROUP": "data",
    "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": "token counts",
}
BUCKET_ELEMENTS = 40_000_000  # Megatron's least


@pytest.fixture(scope="module")
def all_traces():
    command = [sys.executable, "-m", "tests.gpu_paths.trace", *CASES]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-8000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(params=CASES)
def traced(request, all_traces):
    """The job, the number of prompts in its passes, and a trace for each end of its pipeline."""
    from tests.gpu_paths.trace import job_of, traced_prompts

    job, traces = job_of(request.param), [each for each in all_traces if each["case"] == request.param]
    assert {each["stage"] for each in traces} == {0, job.config.parallel.pipeline - 1}
    assert {each["layers"] for each in traces} == {"transformer_engine" if job.has_fused_layers else "local"}
    return job, traced_prompts(job), traces


def test_the_plan_is_within_a_tenth(traced):
    job, prompts, traces = traced
    for trace in traces:
        for model in job.models:
            own, stage = trace["models"][model.name], trace["stage"]
            assert sum(state_bytes(job, model, stage).values()) == pytest.approx(own["state"]["kept"], rel=0.02)
            planned = Pass(job, model, stage, prompts)
            if "scoring" in own:
                assert planned.inference_bytes() == pytest.approx(own["scoring"]["peak"], rel=0.1), model.name
            if model.name == "policy":
                assert planned.training_bytes() == pytest.approx(own["update"]["peak"], rel=0.1)


def test_a_pass_leaves_nothing_in_the_way_of_the_engine(traced):
    """But for TransformerEngine's workspace, and its stand-in for each shape of gradient."""
    for trace in traced[2]:
        policy = trace["models"]["policy"]
        assert policy["scoring"]["kept"] + policy["update"]["kept"] < 256 << 20


def test_an_update_has_the_collectives_that_its_layout_needs_and_no_others(traced):
    job, prompts, traces = traced
    policy, config = job.models[0], job.config
    for trace in traces:
        update, stage = trace["models"]["policy"]["update"], trace["stage"]
        counts, sizes = Counter(), Counter()
        for key, count in update["counts"].items():
            kind = GROUPS.get(key.split()[0], "other")
            counts[kind] += count
            sizes[kind] += update["bytes"][key]
        tokens = Pass(job, policy, stage, prompts).pack_tokens
        packs = prompts * config.rollout.n // job.replicas * config.max_length // tokens
        expected = pack_traffic(job, policy, stage, tokens, trains=True)
        expected_sizes = {kind: packs * traffic.bytes for kind, traffic in expected.items()}
        expected_sizes["data"] = update_bytes(job, policy, stage)
        for kind in ("tensor", "expert", "pipeline", "data"):
            assert sizes[kind] == pytest.approx(expected_sizes.get(kind, 0), rel=0.03), kind
        assert sizes["token counts"] + sizes["other"] <= 1e-3 * sizes.total()

        buffers = [buffer.size for buffer in buffer_sizes(job, policy, stage) if buffer.replicas > 1]
        most = Counter({kind: packs * traffic.calls for kind, traffic in expected.items()})
        most["tensor"] += 5 * packs + 1  # the embedding, the head and its softmax; the norms' gradients
        most["token counts"] = most["expert"] / 3  # once for each forward pass of a layer's experts
        most["expert"] *= 1.5  # the routers' weights travel to the experts too
        most["data"] = sum(2 * math.ceil(size / BUCKET_ELEMENTS) for size in buffers)
        most["other"] = 3  # the outputs, the experts' load and the gradient's norm
        assert counts <= most
