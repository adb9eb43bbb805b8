"""The trainer's RoPE against vLLM's rotary classes, from a config.json that vLLM has read itself."""

import json
import os
from pathlib import Path

import pytest
import torch

from prime_megatron.models.overrides import vllm_overrides
from prime_megatron.models.rope import max_positions, read_rope
from tests.ranks import on_ranks
from tests.rope_cases import BASE, BOTH, TRANSFORMERS, VLLM

pytestmark = pytest.mark.vllm


def vllm_table(folder, overrides):
    """[positions, cosines and sines], as a model's attention layer would get it."""
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding import get_rope

    config = ModelConfig(str(folder), skip_tokenizer_init=True, hf_overrides=overrides).hf_config
    with set_current_vllm_config(VllmConfig()):
        rope = get_rope(64, config.max_position_embeddings, rope_parameters=config.rope_parameters, dtype=torch.float32)
    return rope.cos_sin_cache


def compare_every_case(root):
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    for number, (name, keys) in enumerate((BOTH | VLLM | TRANSFORMERS).items()):
        config, folder = BASE | keys, Path(root) / str(number)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        ours, length = read_rope(config, 64), max_positions(config)
        angles = torch.arange(length)[:, None] * torch.tensor(ours.frequencies)
        expected = torch.cat([angles.cos(), angles.sin()], 1) * ours.attention_factor
        # Without overrides is how vLLM would serve the model, or an export of it.
        for overrides in [vllm_overrides(config)] if name in TRANSFORMERS else [vllm_overrides(config), {}]:
            table = vllm_table(folder, overrides)[:length]
            assert (table - expected).abs().max() < 1e-3, (name, overrides)


def test_vllm_rotates_as_the_trainer_does(tmp_path):
    on_ranks(1, compare_every_case, tmp_path)
