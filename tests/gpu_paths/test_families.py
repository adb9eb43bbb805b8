"""Whole steps of the families whose layers differ on the pretend device, against one CPU rank in float32."""

import json

import pytest

from tests.gpu_paths.test_commands import EXPERT_WAIT, ONE_CPU_RANK, PURE
from tests.gpu_paths.toy import QUICK, WITHOUT_TRITON, assert_same_within_rounding, write_toy
from tests.toy import read_metrics

pytestmark = pytest.mark.gpu_paths

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 8}
MODELS = {
    "smollm3": {},
    "gemma3": {"tie_word_embeddings": True},
    # With the toy's usual weights, bfloat16 moves the delta rule's gradients by a tenth, on the CPU too.
    "qwen3_5": {"tie_word_embeddings": True, "rope_parameters": YARN, "spread": 0.05},
    "qwen3_5_moe": {"num_experts_per_tok": 8, "spread": 0.05},  # all experts, so that rounding cannot change a choice
}
# What is learned, and the layout of two ranks with each stack. Between them, the runs have every kind of split.
RECIPES = {
    "prime": (["algorithm.name=prime"], {"local": "{tensor: 2}", "te": "{pipeline: 2}"}),
    "pure": (PURE, {"local": "{}", "te": "{tensor: 2}"}),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", MODELS)
def test_both_kinds_of_layers_agree_with_the_cpu(machine, tmp_path, family, recipe):
    learned, layouts = RECIPES[recipe]
    words = ["train", *write_toy(tmp_path, family=family, **MODELS[family]), *learned, *WITHOUT_TRITON]
    words += ["data={prompts_per_step: 2, max_response_length: 5}", "run.total_steps=1"]
    machine("cpu").run(tmp_path, *words, *ONE_CPU_RANK, "run.dir=cpu", patches=QUICK)
    for stack, layers in {"local": "local", "te": "transformer_engine"}.items():
        own = [f"parallel={layouts[stack]}", f"run.dir={stack}"]
        done = machine(stack).run(tmp_path, *words, *own, ranks=2, patches=QUICK)
        assert f"layers {layers}" in done.text
        assert [wait for wait in done.waits if EXPERT_WAIT not in wait] == []
        assert read_metrics(tmp_path / stack)[-1]["rollout/logprob_gap"] < 0.02
        assert_same_within_rounding(tmp_path / stack, tmp_path / "cpu")


def test_cuda_graphs_advance_a_recurrent_state_once_a_step(machine, tmp_path):
    words = ["eval", *write_toy(tmp_path, family="qwen3_5", spread=0.5), "data.val_files=[val.jsonl]"]
    responses = []
    for stack in ("local", "cpu"):
        machine(stack).run(tmp_path, *words, "eval={n: 4, temperature: 1}", "model.dtype=float32", f"run.dir={stack}")
        (file,) = (tmp_path / stack).glob("eval/*/responses.jsonl")
        responses.append([json.loads(line)["response"] for line in file.open()])
    assert responses[0] == responses[1] and len(set(responses[0])) > 4
