"""In bfloat16 a small LoRA update reaches the merged weights, with the same bits wherever it is merged."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from prime_megatron.backend.lora import LoraModel
from prime_megatron.backend.model import Model
from prime_megatron.cli.export import export
from prime_megatron.models.files import WeightReader
from prime_megatron.models.hub import fetch_model
from prime_megatron.models.stored import WHOLE
from prime_megatron.models.tensors import Adapter
from tests.backend.test_parity import runtime_for
from tests.ranks import on_ranks
from tests.tiny import save_tiny
from tests.toy import make_toy, read_weights, train_toy

SIZES = {"hidden_size": 128, "intermediate_size": 256, "spread": 0.03}


def check_merging(folder, **layout):
    """The update is about 1e-5 an element, as after 40 updates at a rate of 5e-6."""
    runtime = replace(runtime_for(**layout), dtype=torch.bfloat16)
    base = Model(folder, runtime, trainable=False)
    model, start = LoraModel(base, Adapter(32, 32.0, str(folder)), "policy"), dict(base.tensors())
    torch.testing.assert_close(dict(model.tensors()), start, atol=0, rtol=0)
    for shard in model.shards:
        if "lora_B" in shard.spec.name:
            values = 2e-5 * torch.randn(shard.spec.shape, generator=torch.Generator().manual_seed(0))
            shard.write(shard.parameter.detach(), values[shard.block].contiguous())
    for_engine, exported = dict(model.tensors()), folder.with_name("exported")
    model.export(exported)
    torch.testing.assert_close(read_weights(exported), for_engine, atol=0, rtol=0)

    # The reader merges whole tensors in one process.
    adapter = fetch_model(str(exported / "adapter"))
    rounded, exact, plain = WeightReader(adapter, dtype=torch.bfloat16), WeightReader(adapter), WeightReader(folder)
    kept = nearest = whole = 0
    for name, tensor in for_engine.items():
        assert torch.equal(tensor, rounded.read(name, WHOLE).bfloat16()), name
        update, before = exact.read(name, WHOLE) - plain.read(name, WHOLE), start[name].float()
        kept += ((tensor - before) * update).sum()
        nearest += (((before + update).bfloat16() - before) * update).sum()
        whole += update.square().sum()
    assert kept / whole == pytest.approx(1, abs=0.03) and nearest / whole < 0.3
    runtime.mesh.barrier()


def test_a_small_update_reaches_the_engine_and_the_export(tmp_path):
    save_tiny(tmp_path / "model", **SIZES)
    check_merging(tmp_path / "model")


def two_ranks(folder):
    check_merging(Path(folder) / "model", tensor=2)
    check_merging(Path(folder) / "model", pipeline=2)
    check_merging(Path(folder) / "sections", tensor=2)


@pytest.mark.slow
def test_every_layout_merges_to_the_same_bits(tmp_path):
    save_tiny(tmp_path / "model", **SIZES)
    save_tiny(tmp_path / "sections", family="qwen3_5_text", **SIZES)  # a rank's rows of q and of qkv lie apart
    on_ranks(2, two_ranks, tmp_path)


def test_a_resumed_run_and_its_checkpoint_merge_to_the_same_bits(tmp_path):
    toy, settings = make_toy(tmp_path), ["algorithm.name=grpo", "model.dtype=bfloat16", "lora.rank=4"]
    settings += ["data.val_files=[]", "model.config_overrides={rope_theta: 500}"]
    expected = read_weights(train_toy(toy, tmp_path / "whole", *settings) / "model")
    train_toy(toy, tmp_path / "run", *settings, "run.total_steps=1")
    run = train_toy(toy, tmp_path / "run", *settings)
    export(run, tmp_path / "exported")
    for folder in (run / "model", tmp_path / "exported"):
        torch.testing.assert_close(read_weights(folder), expected, atol=0, rtol=0)
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(expected[name], read_weights(tmp_path / "model")[name].bfloat16())
    from_adapter = WeightReader(fetch_model(str(run / "model/adapter")), dtype=torch.bfloat16)
    assert torch.equal(from_adapter.read(name, WHOLE), expected[name])
    assert from_adapter.architecture == WeightReader(run / "model").architecture
