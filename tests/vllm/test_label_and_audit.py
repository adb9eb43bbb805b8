"""`label` and `audit` with real vLLM."""

import json
import subprocess
import sys
from statistics import fmean

import pytest
import torch

from tests.toy import make_toy

pytestmark = pytest.mark.vllm


@pytest.fixture
def toy(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("runs in float32 on the CPU: set CUDA_VISIBLE_DEVICES=")
    return make_toy(tmp_path, hidden_size=64, head_dim=32, tie_word_embeddings=True)


def run(command, toy, *settings):
    words = [sys.executable, "-m", "prime_megatron", command, toy, "rollout.engine=vllm", *settings]
    done = subprocess.run(["timeout", "--kill-after=20", "600", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_labels_are_higher_after_a_start_that_is_ahead(toy):
    """A response is right if it has more a than b, so completions that lost their prefix would show no difference."""
    run("label", toy, "label={soft: true, completions: 8}", "data.prompts_per_step=20", "rollout.n=8")
    ahead, behind = [], []
    for row in map(json.loads, (toy.parent / "run/label/steps.jsonl").open()):
        for step, label in enumerate(row["labels"][:-1]):
            text = "".join(row["completions"][: step + 1])
            if lead := text.count("a") - text.count("b"):
                (ahead if lead > 0 else behind).append(label)
    assert min(len(ahead), len(behind)) >= 3 and fmean(ahead) > fmean(behind) + 0.3


def test_an_audit_of_the_outcome_alone_finds_no_difference(toy):
    settings = ["algorithm.name=rloo", "audit={steps: 4, reference_responses: 128}", "data.prompts_per_step=16"]
    output = run("audit", toy, *settings)
    found = json.loads((toy.parent / "run/audit/summary.json").read_text())
    assert output.splitlines()[-1] == found["sentence"] and found["summed_alignment"] > 0.1
    assert found["alignment"] == pytest.approx(found["outcome_alignment"], abs=0.05)
