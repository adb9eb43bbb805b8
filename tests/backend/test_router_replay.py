"""Replayed choices against transformers with its routers forced, and the experts' load."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

from prime_megatron.backend.learner import Learner
from prime_megatron.backend.model import Model, NextTokens
from prime_megatron.backend.packing import Budget
from tests.backend.test_parity import (
    MODELS,
    OPTIMIZER,
    TEMPERATURE,
    assert_near,
    gradients,
    hf_gradient,
    plain_outputs,
    runtime_for,
    some_rows,
)
from tests.ranks import on_ranks
from tests.tiny import save_tiny

LAYERS, EXPERTS, CHOSEN = 3, 8, 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("model"), **MODELS["qwen3_moe"])
    return folder


def check_replay(folder, runtime, layers=LAYERS, experts=EXPERTS):
    # Packs of one length, where another pack's choices could not fail on their shape.
    sequences, responses = some_rows(lengths=((9, 9, 9, 9),))
    generator = torch.Generator().manual_seed(0)
    choices = torch.rand(4, 8, layers, 5, generator=generator).topk(CHOSEN).indices  # experts 4 to 6 get none
    choices[choices == 4] = experts - 1
    choices[1, 3:] = -1  # the engine has not told
    hf, rows, load = transformers.AutoModelForCausalLM.from_pretrained(folder), [], torch.zeros(layers, experts)
    hf.register_forward_pre_hook(lambda *_: rows.append(choices[len(rows)]))

    def force(layer, _module, _inputs, output):
        logits, _, own = output
        given = rows[-1][:, layer]
        chosen = torch.cat([own[:-8], given.where(given >= 0, own[-8:])])
        load[layer] += chosen[-8:].flatten().bincount(minlength=experts)
        return logits, logits.gather(1, chosen).softmax(1), chosen

    for number, layer in enumerate(hf.model.layers):
        layer.mlp.gate.register_forward_hook(partial(force, number))
    expected = plain_outputs(hf, sequences, responses)[:, 0]
    expected.sum().backward()

    learner, wanted = (
        Learner(Model(folder, runtime, trainable=True), OPTIMIZER),
        NextTokens(torch.cat(responses), TEMPERATURE),
    )
    assert (learner.model.infer(sequences, Budget(0, 1), wanted)[:, 0] - expected).abs().max() > 0.01
    replayed = replace(sequences, experts=list((choices + 1).flatten(2).to(torch.uint8)))
    outputs = learner.backward(replayed, Budget(0, 1), wanted, lambda out, _: out[:, 0].sum())
    torch.testing.assert_close(outputs[:, 0], expected.detach(), atol=1e-4, rtol=0)
    for name, gradient in gradients(learner).items():
        assert_near(gradient, hf_gradient(hf, name), 2e-4, name)
    assert learner.model.expert_load.tolist() == load.tolist()


@pytest.mark.parametrize("recompute", [False, True])
def test_one_rank(folder, recompute):
    check_replay(folder, runtime_for(recompute=recompute))


def check_256_experts(folder, runtime):
    """The last one's byte is 0, which is also what a token without a choice has."""
    if runtime.mesh.rank == 0:
        sizes = {"num_hidden_layers": 1, "use_cache": False, "num_experts": 256, "moe_intermediate_size": 8}
        save_tiny(folder, family="qwen3_5_moe_text", **sizes)
    runtime.mesh.barrier()
    check_replay(folder, runtime, 1, 256)


def two_ranks(folder):
    check_256_experts(Path(folder).with_name("256_experts"), runtime_for(expert=2))
    for layout in ({"pipeline": 2}, {"tensor": 2}, {"tensor": 2, "expert": 2}, {"context": 2}, {"expert": 2}):
        check_replay(Path(folder), runtime_for(recompute=True, **layout))
    # With two packs in flight, experts that are recomputed on their own must find their own pack's routing.
    check_replay(Path(folder), runtime_for(recompute="selective", pipeline=2))


@pytest.mark.slow
def test_two_ranks(folder):
    on_ranks(2, two_ranks, folder)
