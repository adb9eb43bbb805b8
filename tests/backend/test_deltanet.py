"""Qwen3.5's layers under each layout, against transformers; and no family lets one sequence reach another."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from prime_megatron.backend.model import Model, NextTokens
from prime_megatron.backend.packing import Budget
from tests.backend.test_parity import TEMPERATURE, check_parity, runtime_for, some_rows
from tests.gpu_paths.patches import small_buckets
from tests.ranks import on_ranks
from tests.tiny import save_tiny

MODELS = {name: {"family": name} for name in ("qwen3_5_text", "qwen3_5_moe_text", "gemma3_text", "smollm3")}
LONG_ROWS = {"prompt_length": 60, "lengths": ((70, 2), (9,))}  # several chunks, one of them shared


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, options in MODELS.items():
        save_tiny(folder / name, **options)
    return folder


def test_a_state_carries_over_chunks_and_from_a_shared_prompt(models):
    check_parity(models / "qwen3_5_moe_text", runtime_for(recompute=True), 1000, some_rows(**LONG_ROWS))


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_the_sequences_of_a_pack_do_not_reach_each_other(models, name, share):
    sequences, responses = some_rows()
    model, wanted = Model(models / name, runtime_for(share=share), trainable=False), torch.cat(responses)

    def by_row(sequences, budget):
        outputs = model.infer(sequences, budget, NextTokens(wanted, TEMPERATURE, "value"))
        return outputs.split([len(response) for response in responses])

    packed = by_row(sequences, Budget(1000))
    torch.testing.assert_close(packed, by_row(sequences, Budget(0, 1)), atol=1e-5, rtol=0)
    bodies = [body.flip(0) if row == 1 else body for row, body in enumerate(sequences.bodies)]
    prompts = [[*prompt[:-1], 7] if group == 1 else prompt for group, prompt in enumerate(sequences.prompts)]
    changed = by_row(replace(sequences, prompts=prompts, bodies=bodies), Budget(1000))
    # An expert's matmul may round differently with another number of tokens.
    limit = 1e-5 if model.architecture.experts else 0
    moved = [bool((after - before).abs().max() > limit) for before, after in zip(packed, changed, strict=True)]
    assert moved == [False, True, False, True, True, False]


def test_equal_models_give_equal_bits(models):
    sequences, responses = some_rows()
    runtime, wanted = replace(runtime_for(), dtype=torch.bfloat16), NextTokens(torch.cat(responses), TEMPERATURE)
    frozen, trained = (Model(models / "qwen3_5_moe_text", runtime, trainable=flag) for flag in (False, True))
    assert torch.equal(frozen.infer(sequences, Budget(1000), wanted), trained.infer(sequences, Budget(1000), wanted))


def two_ranks(models):
    dense, mixture = (Path(models) / name for name in ("qwen3_5_text", "qwen3_5_moe_text"))
    check_parity(dense, runtime_for(tensor=2, sequence=False), 1000)
    check_parity(dense, runtime_for(pipeline=2, recompute=True))
    check_parity(dense, runtime_for(context=2), 1000)
    check_parity(mixture, runtime_for(tensor=2, recompute="selective"), 1000)
    check_parity(mixture, runtime_for(tensor=2, expert=2), 1000)
    small_buckets()
    check_parity(mixture, runtime_for(expert=2, overlap=True), rows=some_rows(lengths=((7,),)))  # an empty pack too


@pytest.mark.slow
def test_two_ranks(models):
    on_ranks(2, two_ranks, models)
