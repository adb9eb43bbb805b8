"""RoPE's keys, against transformers. tests/vllm/test_rope.py compares them with vLLM."""

import copy

import pytest
import transformers
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from prime_megatron.errors import UserError
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.overrides import overridden_config, vllm_overrides
from prime_megatron.models.rope import read_rope
from tests.rope_cases import BASE, BOTH, LLAMA3, TRANSFORMERS, VLLM, YARN


@pytest.mark.parametrize("name", BOTH | TRANSFORMERS)
def test_it_rotates_as_transformers_does(name):
    config = BASE | (BOTH | TRANSFORMERS)[name]
    theirs = Qwen3RotaryEmbedding(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    ours = read_rope(config, 64)
    assert ours.frequencies == pytest.approx(theirs.inv_freq.tolist(), rel=1e-5)
    assert ours.attention_factor == pytest.approx(theirs.attention_scaling)


def test_r1s_attn_factor_takes_yarns_scale_back():
    for change, expected in (({"rope_scaling": YARN}, 1.29648 / 8), (VLLM["attn_factor"], 1 / 8)):
        assert Architecture.from_config(BASE | change).stack[0].attention.scale == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_scaling": "yarn"}, "must hold keys"),
        ({"rope_parameters": {"full_attention": YARN}}, "each type of layer .'full_attention'"),
        ({"rope_scaling": YARN | {"rope_dim": 32}}, "rope_dim"),
        (
            {"rope_scaling": YARN | {"partial_rotary_factor": 1.0}, "partial_rotary_factor": 0.5},
            "partial_rotary_factor",
        ),
        ({"rotary_pct": 0.25}, "rotary_pct"),
        ({"rotary_emb_fraction": 0.5}, "rotary_emb_fraction"),
        ({"rope_scaling": {"use_fope": True}}, "use_fope"),
        ({"xdrope_section": [16, 16]}, "xdrope_section"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ({"rope_scaling": YARN, "original_max_position_embeddings": 256}, "of 256, and its RoPE one of 512"),
        ({"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}, "mscale"),
        ({"rope_scaling": YARN | {"attn_factor": "0.9"}}, "a positive number for attn_factor"),
        ({"rope_scaling": YARN | {"factor": float("inf")}}, "a positive number for factor"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 2}}, "from 0 to 1 for extrapolation_factor"),
        ({"rope_scaling": YARN | {"apply_yarn_scaling": "false"}}, "true or false for apply_yarn_scaling"),
        ({"rope_scaling": YARN, "rope_theta": 1}, "above 1 for rope_theta"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 0.5}}, "high_freq_factor below"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(change, message):
    with pytest.raises(UserError, match=message):
        Architecture.from_config(BASE | change)


def test_two_scales_that_disagree_are_refused_with_a_remedy_that_works():
    config = BASE | {"rope_scaling": YARN | {"attention_factor": 1.3, "attn_factor": 0.5}}
    with pytest.raises(UserError, match=r"1\.3.* 0\.569.*rope_scaling\.attention_factor=null"):
        read_rope(config, 64)
    mended = overridden_config(config, {"rope_scaling": {"attention_factor": None}})
    assert read_rope(mended, 64).attention_factor == pytest.approx(0.569315)


def test_dual_chunk_attention_is_refused_for_vllm_alone():
    config = BASE | {"dual_chunk_attention_config": {"chunk_size": 1024, "local_size": 128}}
    assert read_rope(config, 64) == read_rope(BASE, 64)
    with pytest.raises(UserError, match=r"dual_chunk_attention_config.*rollout\.engine=embedded"):
        vllm_overrides(config)
