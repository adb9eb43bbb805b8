"""vLLM on the families whose layers differ: as the engine, and serving exports. The cases are in family_cases.py."""

import json
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.vllm

FAMILIES = ["smollm3", "gemma3", "qwen3_5", "qwen3_5_moe"]
CASES = [f"{family}:follows_new_weights" for family in ["mistral", *FAMILIES]]
CASES += [f"{family}:{case}" for family in FAMILIES for case in ("trains", "serves_the_export")]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("runs on the CPU: set CUDA_VISIBLE_DEVICES=")
    folder = tmp_path_factory.mktemp("families")
    command = ["timeout", "900", sys.executable, "-m", "tests.vllm.family_cases", folder, *CASES]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "failures.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_family(failures, case):
    assert not failures[case], failures[case]
