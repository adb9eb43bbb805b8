"""Qwen3.5 through flash-linear-attention's real kernels, which are slow in the interpreter: one small pack."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.gpu_paths.toy import ROUNDING
from tests.tiny import save_tiny

pytestmark = pytest.mark.gpu_paths


def compare_with_the_reference(arguments):
    from prime_megatron.backend import layer_check, model
    from prime_megatron.backend.packing import Budget, Sequences
    from prime_megatron.backend.startup import start_runtime
    from prime_megatron.config import load_config
    from prime_megatron.distributed.world import join_world

    join_world()
    model.check_kernels = lambda *_: []  # the kernels lane runs that check
    (folder,) = arguments
    kernels = {"layers": "local", "log_probs": "torch", "elementwise": "torch"}
    config = load_config({"run": {"dir": "."}, "model": {"path": folder, "dtype": "bfloat16"}, "kernels": kernels})
    runtime = start_runtime(config.parallel, config.model, config.kernels)
    assert runtime.kernels.delta_rule == "fla"
    sequences = Sequences([[5, 9, 2, 7]], [0, 0], [torch.arange(10, 16), torch.arange(30, 33)])
    wanted, results = model.NextTokens(torch.arange(11), 1.0), []
    for each in runtime, replace(runtime, kernels=replace(runtime.kernels, delta_rule="torch")):
        learner = layer_check._learner(Path(folder), each)
        outputs = learner.backward(sequences, Budget(64), wanted, lambda values, _: values[:, 0].sum())
        parameters = learner.model.trunk.decoder.layers[0].self_attention.parameters()
        results.append([outputs[:, 0], torch.cat([parameter.main_grad.flatten() for parameter in parameters]).cpu()])
    for ours, reference in zip(*results, strict=True):
        assert 0 < (ours - reference).norm() < ROUNDING * reference.norm()


def test_the_kernels_agree_with_the_reference_and_the_host_does_not_wait(machine, tmp_path):
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
    save_tiny(tmp_path / "model", family="qwen3_5_text", linear_value_head_dim=16, **sizes)
    entry = f"{__name__}:compare_with_the_reference"
    assert not machine("te").run(tmp_path, "model", entry=entry, patches=["no_startup_checks"]).waits
