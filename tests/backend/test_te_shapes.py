"""What we hand to TransformerEngine's attention, against its own checks, taken from its source."""

import ast
import itertools
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from prime_megatron.backend import packing
from prime_megatron.backend.gpt import Runtime
from prime_megatron.backend.layers import PackedAttention
from prime_megatron.backend.model import Model, NextTokens
from prime_megatron.backend.packing import Budget, Packer, Sequences
from prime_megatron.backend.startup import create_mesh
from prime_megatron.kernels.choice import Kernels
from prime_megatron.settings.parallel import ParallelConfig
from prime_megatron.testing.random_model import model_config, write_random_model

pytestmark = pytest.mark.kernels

SOURCE = Path(sys.prefix) / "sources/transformer_engine/pytorch/attention/dot_product_attention/utils.py"
# Rows as (prompt tokens, body tokens).
BATCHES = [[], [(1, 0)], [(1, 0)] * 3, [(1, 1)], [(2, 0), (1, 0)], [(7, 60), (1, 0), (3, 2)]]


@pytest.fixture(scope="module")
def get_qkv_layout():
    """The module cannot be imported without CUDA's libraries, but this function needs none."""
    wanted = ("get_qkv_format", "get_qkv_layout")
    functions = [node for node in ast.parse(SOURCE.read_text()).body if getattr(node, "name", None) in wanted]
    future = ast.parse("from __future__ import annotations").body
    scope = {"torch": torch, "np": np, "warnings": warnings}
    scope |= dict.fromkeys(["is_in_onnx_export_mode", "is_cpu_offload_enabled"], lambda: False)
    exec(compile(ast.Module([*future, *functions], []), SOURCE, "exec"), scope)
    return scope["get_qkv_layout"]


def sequences(rows):
    bodies = [torch.full((body,), 5) for _, body in rows]
    return Sequences([[4] * prompt for prompt, _ in rows], list(range(len(rows))), bodies)


def run_attention(folder, heads, kv_heads, family, check):
    """Megatron splits q, k and v the same way for both layer specs. Its RoPE then makes q and k anew."""
    shape = model_config(family, layers=1, hidden=16, mlp=16, heads=heads, kv_heads=kv_heads, head_size=8, vocabulary=9)
    runtime = Runtime(create_mesh(ParallelConfig()), torch.float32, Kernels(), share_prompts=False)
    model = Model(write_random_model(folder, shape), runtime, trainable=False)
    (attention,) = (module for module in model.trunk.modules() if isinstance(module, PackedAttention))
    seen = []

    def hook(_, arguments):
        q, k = (torch.empty(x.shape) for x in arguments[:2])
        seen.append(check(q, k, arguments[2], qkv_format="thd")[0])

    attention.register_forward_pre_hook(hook)
    for batch in map(sequences, BATCHES):
        model.infer(batch, Budget(64), NextTokens(torch.ones(batch.output_offsets[-1], dtype=torch.long), 1.0))
    return seen


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (5, 1), (14, 2), (4, 4)])  # a rank's share
def test_it_recognises_the_memory_layout_of_every_pack(get_qkv_layout, tmp_path, heads, kv_heads, family):
    layouts = run_attention(tmp_path / "model", heads, kv_heads, family, get_qkv_layout)
    assert len(layouts) >= len(BATCHES) and set(layouts) == {"thd_thd_thd"}


def test_it_would_refuse_a_pack_of_one_token(get_qkv_layout, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MIN_LONGEST_SEGMENT", 1)
    with pytest.raises(RuntimeError, match="qkv memory layout is not supported"):
        run_attention(tmp_path / "model", 2, 1, "qwen2", get_qkv_layout)


def test_every_ranks_pack_is_whole_sequences_that_split_evenly():
    """TransformerEngine takes only boundaries: no shared prefix, no empty sequence, and no token outside them."""
    for rows, ranks, multiple in itertools.product(BATCHES, (1, 7, 16), (1, 2, 8)):
        for rank in range(ranks):
            for pack in Packer(ranks, rank, multiple, False, 100.0).pack(sequences(rows), Budget(64))[1]:
                assert sum(pack.segment_lengths) == len(pack.token_ids) and len(pack.token_ids) % multiple == 0
                assert min(pack.segment_lengths) >= 1 and max(pack.segment_lengths) >= 2
                assert not any(length for _, length in pack.prefixes)
                assert pack.positions.tolist() == [at for length in pack.segment_lengths for at in range(length)]


def test_the_backend_is_asked_for_with_fields_that_it_has():
    from prime_megatron.backend import te_attention

    nodes = {getattr(node, "name", None): node for node in ast.parse(SOURCE.read_text()).body}
    fields = {node.target.id for node in nodes["AttentionParams"].body if isinstance(node, ast.AnnAssign)}
    calls = [
        node for node in ast.walk(ast.parse(Path(te_attention.__file__).read_text())) if isinstance(node, ast.Call)
    ]
    (call,) = (each for each in calls if getattr(each.func, "attr", None) == "AttentionParams")
    assert {keyword.arg for keyword in call.keywords} <= fields
    returned = [name.id for name in nodes["get_attention_backend"].body[-1].value.elts]
    assert returned[::2] == ["use_flash_attention", "use_fused_attention", "use_unfused_attention"]
