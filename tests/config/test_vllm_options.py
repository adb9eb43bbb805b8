import re

import pytest

from prime_megatron.errors import UserError
from prime_megatron.rollout.engines.vllm.startup import gpu_options
from prime_megatron.settings.rollout import RolloutConfig
from prime_megatron.settings.vllm_options import with_user_options


def resolved(options, **keys):
    config = RolloutConfig(vllm_options=options, **keys)
    return with_user_options(gpu_options(config), config)


def test_nested_options_join_ours():
    given = {"compilation_config": {"cudagraph_mode": "FULL", "pass_config": {"enable_qk_norm_rope_fusion": True}}}
    assert resolved(given, max_sequences=600)["compilation_config"] == {
        "cudagraph_mode": "FULL",
        "max_cudagraph_capture_size": 608,
        "pass_config": {"fuse_allreduce_rms": False, "enable_qk_norm_rope_fusion": True},
    }


@pytest.mark.parametrize("nothing", [None, {}, {"pass_config": None}, {"pass_config": {"fuse_allreduce_rms": None}}])
def test_a_null_does_not_remove_ours(nothing):
    assert resolved({"compilation_config": nothing}) == resolved({})


@pytest.mark.parametrize("sizes", [{"cudagraph_capture_sizes": [1, 8]}, {"max_cudagraph_capture_size": 64}])
def test_the_users_graph_sizes_replace_ours_at_either_level(sizes):
    ours = {"pass_config": {"fuse_allreduce_rms": False}}
    assert resolved(sizes, max_sequences=600)["compilation_config"] == ours
    assert resolved({"compilation_config": sizes}, max_sequences=600)["compilation_config"] == ours | sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "fp8"}, "quantization cannot be used: the trainer's tensors"),
        ({"quantization_config": {"linear": "fp8"}}, "quantization_config cannot"),
        ({"kernel_config": {"moe_backend": "cutlass"}}, "kernel_config cannot"),
        ({"cpu_offload_gb": 4}, "cpu_offload_gb cannot"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size cannot be used: an engine is"),
        ({"data_parallel_size": 2}, "data_parallel_size cannot"),
        ({"decode_context_parallel_size": 2}, "decode_context_parallel_size cannot"),
        ({"spec_method": "ngram"}, "spec_method cannot"),
        ({"attention_config": {"use_non_causal": True}}, "attention_config.use_non_causal cannot"),
        ({"compilation_config": {"pass_config": {"fuse_allreduce_rms": True}}}, "fuse_allreduce_rms cannot"),
        ({"compilation_config": 3}, "compilation_config has to be a mapping, not 3"),
        ({"compilation_config": '{"mode": 0}'}, "compilation_config has to be a mapping"),
        ({"kv_cache_dtype": "fp8"}, "set rollout.kv_cache_dtype"),
        ({"load_format": "auto"}, "relies on its own value"),
    ],
)
def test_what_would_part_the_engine_from_the_trainer_is_refused(options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        resolved(options)


def test_options_that_restate_a_default_or_a_key_change_nothing():
    given = {"quantization": None, "pipeline_parallel_size": 1, "enable_lora": False, "model_impl": "auto"}
    assert resolved(given | {"disable_custom_all_reduce": False}) == resolved({})


def test_the_custom_all_reduce_is_on_unless_the_key_is_off():
    assert resolved({})["disable_custom_all_reduce"] is False
    assert resolved({}, custom_all_reduce=False)["disable_custom_all_reduce"] is True
    assert resolved({"disable_custom_all_reduce": True})["disable_custom_all_reduce"] is True
    with pytest.raises(UserError, match=r"set rollout\.custom_all_reduce"):
        resolved({"disable_custom_all_reduce": False}, custom_all_reduce=False)


def test_the_key_for_an_fp8_cache_reaches_vllm():
    assert [resolved({}, kv_cache_dtype=each)["kv_cache_dtype"] for each in ("auto", "fp8")] == ["auto", "fp8"]
