"""Which of vLLM's options a user may set in `rollout.vllm_options`, and how they join the trainer's own."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from prime_megatron.errors import UserError
from prime_megatron.settings.rollout import RolloutConfig

_KEY_FOR_OPTION = {
    "model": "model.path",
    "dtype": "model.dtype",
    "seed": "run.seed",
    "hf_overrides": "model.config_overrides",
    "max_model_len": "data.max_prompt_length and data.max_response_length",
    "tensor_parallel_size": "rollout.tensor_parallel",
    "max_num_seqs": "rollout.max_sequences",
    "gpu_memory_utilization": "rollout.gpu_memory_utilization",
    "enforce_eager": "rollout.enforce_eager",
    "kv_cache_dtype": "rollout.kv_cache_dtype",
    "disable_custom_all_reduce": "rollout.custom_all_reduce",
    "enable_return_routed_experts": "rollout.router_replay",
}
_FIXED = (
    *("config_format", "load_format", "distributed_executor_backend", "enable_prefix_caching", "skip_tokenizer_init"),
    *("generation_config", "logprobs_mode", "disable_log_stats", "use_tqdm_on_load", "enable_sleep_mode"),
    "stream_interval",
)
# Features that are off by default, by the reason why they have to stay off.
_FEATURES = {
    "the trainer's tensors are copied into vLLM's as they are, so vLLM may not convert, reorder or move them": (
        *("*quantization*", "kernel_config", "moe_backend", "linear_backend", "*lora*", "cpu_offload_*", "offload_*"),
        *("model_weights", "model_loader_extra_config", "weight_transfer_config", "enable_ep_weight_filter"),
    ),
    "an engine is rollout.tensor_parallel of the job's own ranks, and is split in no other way": (
        *("*_parallel_size", "data_parallel_*", "dcp_*", "cp_*", "nnodes", "node_rank", "master_*", "device_ids"),
        *("enable_expert_parallel", "expert_placement_strategy", "*eplb*", "enable_elastic_ep", "all2all_backend"),
        *("enable_dbo", "ubatch_size", "dbo_*", "enable_batch_sharded_sampling", "*fault_tolerance*", "numa_bind*"),
    ),
    "vLLM has to compute the model that is trained": (
        *("hf_config_path", "model_impl", "model_class_overrides", "runner", "convert", "pooler_config"),
        *("disable_sliding_window", "kv_sharing_fast_prefill", "diffusion_config", "attention_config.use_non_causal"),
    ),
    "every token has to be drawn, one at a time, from the distribution that the rollout section describes": (
        *("speculative_config", "spec_*", "logits_processors", "override_generation_config", "enable_trace_replay"),
        "return_sampling_mask",
    ),
    "the KV cache has to stay in the engine, which empties it for every new set of weights": (
        *("kv_transfer_config", "kv_offloading_*", "kv_events_config", "ec_*"),
    ),
    "the ranks of an engine each run vLLM's own scheduler and worker, and have to make the same decisions": (
        *("scheduler_cls", "scheduling_policy", "worker_cls", "max_num_queued_*"),
    ),
    "it keeps buffers on the GPU that sleep does not give back": (
        *("compilation_config.pass_config.fuse_allreduce_rms", "compilation_config.pass_config.fuse_gemm_comms"),
    ),
}
_OFF: tuple[object, ...] = (None, False, [], {}, "auto")
_MAPPINGS = ("compilation_config", "compilation_config.pass_config", "attention_config")


def check_vllm_options(config: RolloutConfig) -> None:
    """Refuse the options under which vLLM would no longer follow the trainer. This does not import vLLM."""
    # Either setting may turn the custom all-reduce off, and neither turns it on against the other.
    agrees_with_key: dict[str, list[object]] = {
        "kv_cache_dtype": [config.kv_cache_dtype],
        "disable_custom_all_reduce": [True, not config.custom_all_reduce],
    }
    for name, value in _by_dotted_name(config.vllm_options):
        where = f"rollout.vllm_options.{name}"
        if value in agrees_with_key.get(name, ()):
            continue
        if name in _KEY_FOR_OPTION:
            raise UserError(f"{where}: the trainer relies on its own value of this option; set {_KEY_FOR_OPTION[name]}")
        if name in _FIXED:
            raise UserError(f"{where}: the trainer relies on its own value of this option")
        if name in _MAPPINGS and not isinstance(value, dict | None):
            raise UserError(f"{where} has to be a mapping, not {value!r}")
        reason = _reason_against(name)
        if reason and not _is_default(name, value):
            raise UserError(f"{where} cannot be used: {reason}")


def with_user_options(own: Mapping[str, Any], config: RolloutConfig) -> dict[str, Any]:
    """The trainer's options with the user's merged in, at every depth."""
    check_vllm_options(config)
    # What is left of the refused ones only restates vLLM's defaults.
    return _merged(own, {name: value for name, value in config.vllm_options.items() if not _reason_against(name)})


def _reason_against(name: str) -> str | None:
    for reason, patterns in _FEATURES.items():
        if any(fnmatchcase(name, pattern) and name.count(".") == pattern.count(".") for pattern in patterns):
            return reason
    return None


def _is_default(name: str, value: Any) -> bool:
    if name.endswith("_parallel_size") or name == "nnodes":
        return value in (None, 1)
    return value in _OFF or (name, value) == ("scheduling_policy", "fcfs")


def _by_dotted_name(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every option, and after a mapping also its entries."""
    for name, value in options.items():
        yield prefix + name, value
        if isinstance(value, dict):
            yield from _by_dotted_name(value, f"{prefix}{name}.")


def _merged(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A null leaves the value that the option would have had without it."""
    merged = dict(own)
    for name, value in given.items():
        if isinstance(value, dict) and isinstance(own.get(name), dict):
            merged[name] = _merged(own[name], value)
        elif value is not None:
            merged[name] = value
    return merged
