"""The toy task in bfloat16, and the comparison of a run on the pretend device with one on the CPU."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.tiny import save_tiny
from tests.toy import make_toy, read_metrics

# Triton's interpreter is slow, so the tests that are not about those kernels take the torch references.
WITHOUT_TRITON = [f"kernels.{key}=torch" for key in ("log_probs", "elementwise", "step_weights", "delta_rule")]
QUICK = ["no_startup_checks", "small_buckets", "tokens_from_seeds"]
EXPERTS = {"family": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 6}
# Each of bfloat16's roundings is up to 0.4%, and a gradient has passed through dozens.
ROUNDING = 0.05


def write_toy(folder, **model):
    """Returns the arguments that follow a command's name."""
    config = make_toy(folder, prompts=12, **{"family": "qwen2"} | model)
    # The toy's own PRM has heads of 4, and fused attention takes multiples of 8.
    save_tiny(folder / "prm", family="qwen2", task="TokenClassification", seed=1, spread=0.2)
    sizes = ["data={prompts_per_step: 4, max_response_length: 6, val_files: []}", "actor.max_tokens_per_micro_batch=64"]
    return [config, "model.dtype=bfloat16", "algorithm.filter=none", *sizes]


def assert_same_within_rounding(run, expected, tolerance=ROUNDING):
    """Compares each step's metrics, and Adam's first moments, which are the running mean of the gradients."""
    for ours, theirs in zip(read_metrics(run), read_metrics(expected), strict=True):
        for key in theirs:
            if key.endswith(("/grad_norm", "/entropy", "rm/loss")):
                assert ours[key] == pytest.approx(theirs[key], rel=tolerance), (theirs["step"], key)
            elif key.startswith(("reward/acc", "rollout/tokens", "val/")) and "/loss" not in key:
                assert ours[key] == pytest.approx(theirs[key], rel=tolerance, abs=1e-6), (theirs["step"], key)
    last = max((expected / "checkpoints").glob("step_*"))
    learners = [folder.parent.name for folder in last.glob("*/exp_avg")]
    assert learners
    for learner in learners:
        ours, theirs = (_first_moments(each / "checkpoints" / last.name / learner) for each in (run, expected))
        assert theirs.norm() > 0 and (ours - theirs).norm() < tolerance * theirs.norm(), learner


def _first_moments(folder):
    sizes = dcp.FileSystemReader(folder / "exp_avg").read_metadata().state_dict_metadata
    state = {name: torch.empty(sizes[name].size) for name in sorted(sizes) if hasattr(sizes[name], "size")}
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        dcp.load(state, checkpoint_id=folder / "exp_avg", no_dist=True)
    return torch.cat([tensor.flatten() for tensor in state.values()])
