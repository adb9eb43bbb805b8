"""Mistakes that no run on a CPU would show. Each is planted in the product, to prove that this lane can fail."""

import pytest
import torch

from tests.gpu_paths.toy import EXPERTS, QUICK, WITHOUT_TRITON, write_toy

pytestmark = pytest.mark.gpu_paths

# The ranks, the function with its right and its wrong text, and what the pretend device then says.
MISTAKES = {
    "a tensor left on the host": (
        1,
        ["backend.model:Model._read", "to_device(read_at, device)", "read_at"],
        "embedding mixes cuda and cpu tensors",
    ),
    "one made on the host in a backward pass": (
        1,
        ["kernels.log_probs:_PanelHead.backward", "empty_like(weight)", "empty(weight.shape, dtype=weight.dtype)"],
        "mm mixes cuda and cpu tensors",
    ),
    "a host tensor given to NCCL": (
        2,
        ["backend.model:Model.run", "dist.all_reduce(outputs)", "dist.all_reduce(outputs.cpu())"],
        "NCCL's allreduce_ was given a CPU tensor",
    ),
    "a value read while a CUDA graph is captured": (
        1,
        [
            "rollout.engines.embedded.batch:DecodeBatch._decode",
            "+ lengths",
            "+ lengths.clamp(max=lengths.max().item())",
        ],
        "which a CUDA graph cannot capture",
    ),
    "weights read before their gather has ended": (
        2,
        ["backend.replicas:Replicas.gather_weights", "self.enable_forward_pre_hook()", "return"],
        "uses memory of an allgather that has not been waited for",
    ),
    "weights read while they are offloaded": (
        1,
        ["backend.offload:Offloadable.restore", "if self.resident:", "if self._frozen or self.resident:"],
        "whose memory has been freed",
    ),
}


def one_step(folder):
    sizes = ["run.total_steps=1", "actor.prompts_per_update=2", "offload.reference=true"]
    return ["train", *write_toy(folder), *WITHOUT_TRITON, *sizes]


@pytest.mark.parametrize("name", MISTAKES)
def test_the_run_fails(machine, tmp_path, name):
    ranks, mistake, message = MISTAKES[name]
    patches = [*QUICK, ["plant", *mistake]]
    assert message in machine("local").run(tmp_path, *one_step(tmp_path), ranks=ranks, patches=patches, fails=True).text


def test_a_wait_inside_a_pack_is_seen(machine, tmp_path):
    mistake = ["plant", "backend.model:Model._read", "to_device(read_at, device)", "read_at.to(device)"]
    (wait,) = machine("local").run(tmp_path, *one_step(tmp_path), patches=[*QUICK, mistake]).waits
    assert wait.endswith("_read: a copy to the cuda")


def print_whether_passes_repeat(arguments):
    """Whether two passes through a model with experts give the same bits: the outputs, and then the gradients."""
    from pathlib import Path

    from prime_megatron.backend.learner import Learner
    from prime_megatron.backend.model import Model, NextTokens
    from prime_megatron.backend.packing import Budget, Sequences
    from prime_megatron.backend.startup import start_runtime
    from prime_megatron.config import load_config

    config = load_config(arguments[0], arguments[1:])
    runtime = start_runtime(config.parallel, config.model, config.kernels)
    learner = Learner(Model(Path(config.model.path), runtime, trainable=True), config.actor)
    sequences = Sequences([[3, 4]], [0], [torch.arange(40) % 13])
    wanted, passes = NextTokens(torch.arange(41) % 7, 1.0), []
    for _ in range(2):
        outputs = learner.backward(sequences, Budget(64), wanted, lambda values, _: values[:, 0].sum())
        passes.append((outputs, torch.cat(learner.gradient_buffers)))
    print("repeats:", *(torch.equal(first, second) for first, second in zip(*passes, strict=True)))


@pytest.mark.parametrize("stack", ["local", "te"])
def test_experts_give_the_same_bits_twice_and_megatrons_own_sums_do_not(machine, tmp_path, stack):
    words = [*write_toy(tmp_path, **EXPERTS), *WITHOUT_TRITON]
    entry = "tests.gpu_paths.test_planted:print_whether_passes_repeat"
    assert "repeats: True True" in machine(stack).run(tmp_path, *words, entry=entry, patches=QUICK).text
    mistake = ["plant", "backend.experts:complete_expert_layer", "mlp.token_dispatcher =", "_ ="]
    assert "repeats: False False" in machine(stack).run(tmp_path, *words, entry=entry, patches=[*QUICK, mistake]).text
