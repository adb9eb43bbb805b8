"""Start vLLM inside a training process, and undo what its start does to the process."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist

from prime_megatron.errors import UserError
from prime_megatron.kernels.sizes import round_up
from prime_megatron.models.architecture import Architecture, read_model_config
from prime_megatron.models.families import FAMILIES
from prime_megatron.models.overrides import vllm_overrides
from prime_megatron.settings.rollout import RolloutConfig
from prime_megatron.settings.vllm_options import check_vllm_options, with_user_options
from prime_megatron.support.imports import large_imports

if TYPE_CHECKING:
    from vllm import LLMEngine

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# vLLM captures CUDA graphs for batches up to this size by default, and above 256 for multiples of the step.
DEFAULT_GRAPH_SIZE, GRAPH_SIZE_STEP = 512, 16
CPU_BLOCK_TOKENS = 32
CPU_CACHE_LIMIT_BYTES = 2**30


def start_vllm(
    folder: Path, architecture: Architecture, config: RolloutConfig, *, dtype: torch.dtype, max_length: int, seed: int
) -> "LLMEngine":
    """Start vLLM, awake and with random weights. Every rank calls this, because it creates process groups."""
    check_vllm_options(config)
    _check_layout(architecture, config.tensor_parallel)
    on_gpu = torch.cuda.is_available()
    overrides = _config_overrides(folder, architecture)
    if not on_gpu:
        _check_cpu_limits(architecture, config, dtype)
    _set_environment(on_gpu)
    if on_gpu:
        _check_free_memory(config)
    options = gpu_options(config) if on_gpu else _cpu_options(architecture, config, dtype, max_length)
    if architecture.experts and on_gpu:
        # Its other kernels for experts keep the weights in another order than the one in which they are sent.
        options |= {"moe_backend": "triton", "enable_return_routed_experts": config.router_replay}
    with _process_state_kept(), expandable_segments_afterwards() if on_gpu else nullcontext():
        os.environ["RANK"] = str(dist.get_rank())  # a rollout rank's is not the one that torchrun gave it
        try:
            with large_imports():
                from vllm import EngineArgs, LLMEngine
            from vllm.exceptions import VLLMValidationError
            from vllm.usage.usage_lib import UsageContext
        except ImportError as error:
            raise UserError(
                f"vLLM cannot be imported ({error}). Install the `vllm` extra, or set rollout.engine=embedded"
            ) from error
        if not on_gpu:
            _require_cpu_ops()
        fixed = dict(  # noqa: C408 - they are keyword arguments
            model=str(folder),
            config_format="hf",
            hf_overrides=overrides,
            # Sampling before the first sync then gives nonsense, which the log-prob check catches.
            load_format="dummy",
            dtype=dtype,
            seed=seed % 2**32,
            distributed_executor_backend="external_launcher",
            tensor_parallel_size=config.tensor_parallel,
            max_model_len=max_length,
            max_num_seqs=config.max_sequences,
            enable_prefix_caching=True,  # the responses of a group share their prompt's blocks
            skip_tokenizer_init=True,
            generation_config="vllm",  # not the checkpoint's sampling defaults
            logprobs_mode="processed_logprobs",  # the default ignores temperature
            disable_log_stats=True,
            use_tqdm_on_load=False,
        )
        for name in config.vllm_options:
            if name not in (each.name for each in fields(EngineArgs)):
                raise UserError(f"rollout.vllm_options.{name}: vLLM's EngineArgs has no such option")
        try:
            arguments = EngineArgs(**with_user_options(fixed | options, config))
            return LLMEngine.from_engine_args(arguments, UsageContext.LLM_CLASS)
        except (ValueError, TypeError, VLLMValidationError) as error:  # such as a KV cache too small for one sequence
            raise UserError(
                f"vLLM cannot start: {error}\nIts settings are rollout.gpu_memory_utilization, rollout.max_sequences, "
                "rollout.tensor_parallel, rollout.kv_cache_dtype and rollout.vllm_options; its max_model_len is "
                "data.max_prompt_length + data.max_response_length. rollout.engine=embedded trains without it"
            ) from error


def _config_overrides(folder: Path, architecture: Architecture) -> dict[str, Any] | Callable[[Any], Any]:
    """Return vLLM's `hf_overrides`. Of a vision checkpoint it gets the text model alone, and builds no vision tower."""
    overrides = {"tie_word_embeddings": architecture.tied_embeddings, **vllm_overrides(read_model_config(folder))}
    if not architecture.has_vision:
        return overrides
    text_class = f"{FAMILIES[architecture.family].class_prefix}ForCausalLM"
    return partial(_text_config, overrides | {"architectures": [text_class]})


def _text_config(overrides: dict[str, Any], config: Any) -> Any:
    text = config.get_text_config()
    text.update(overrides)
    return text


def _check_cpu_limits(architecture: Architecture, config: RolloutConfig, dtype: torch.dtype) -> None:
    if architecture.experts and architecture.mlp_size % (32 * config.tensor_parallel):
        raise UserError(
            "on a CPU, vLLM needs a rank's share of an expert to be a multiple of 32; use the embedded engine"
        )
    if config.kv_cache_dtype == "fp8":
        raise UserError("rollout.kv_cache_dtype=fp8 needs a GPU; set it to auto, or use the embedded engine")
    # With those instructions vLLM reorders the convolution's weights once, at its start, and a sync would undo that.
    if architecture.delta_net and (dtype != torch.bfloat16 or torch.cpu._is_avx512_bf16_supported()):
        raise UserError(
            "on a CPU, vLLM can follow a model with Gated DeltaNet layers only in bfloat16, and only on a processor "
            "without AVX-512's instructions for it; set rollout.engine=embedded"
        )


def _check_layout(architecture: Architecture, size: int) -> None:
    sizes = architecture.engine_sizes(dist.get_world_size())
    if size not in sizes:
        raise UserError(
            f"rollout.tensor_parallel={size} does not divide {dist.get_world_size()} ranks and a model with "
            f"{architecture.heads} heads, {architecture.kv_heads} KV heads and MLP size {architecture.mlp_size}. "
            f"These work: {sizes}"
        )


def _set_environment(on_gpu: bool) -> None:
    """Set vLLM's environment variables, some of which it reads when it is imported."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "WARNING" if dist.get_rank() == 0 else "ERROR",
        # These ways to all-reduce keep large buffers that sleep does not give back.
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
        "LOCAL_RANK": str(torch.cuda.current_device() if on_gpu else 0),  # a single process runs without torchrun
    }
    if not on_gpu:
        # There it logs the lack of Triton as an error, and warns at every step that it cannot sleep.
        defaults |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "CRITICAL"}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _check_free_memory(config: RolloutConfig) -> None:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    if free < config.gpu_memory_utilization * total:
        raise UserError(
            f"rollout.gpu_memory_utilization={config.gpu_memory_utilization} asks for "
            f"{config.gpu_memory_utilization * total / 2**30:.1f} GiB, but {free / 2**30:.1f} GiB of the GPU are "
            f"free. Lower it below {free / total:.2f}, or offload more of the trainer (the offload section)"
        )


def gpu_options(config: RolloutConfig) -> dict[str, Any]:
    # On Hopper vLLM would fuse the all-reduce into the next norm through FlashInfer, whatever the variables above say.
    compilation: dict[str, Any] = {"pass_config": {"fuse_allreduce_rms": False}}
    if config.max_sequences > DEFAULT_GRAPH_SIZE and not _chooses_graph_sizes(config.vllm_options):
        compilation["max_cudagraph_capture_size"] = round_up(config.max_sequences, GRAPH_SIZE_STEP)
    return {
        "compilation_config": compilation,
        "enable_flashinfer_autotune": False,  # it tunes kernels for experts and FP8, and lengthens the start
        "gpu_memory_utilization": config.gpu_memory_utilization,
        "enforce_eager": config.enforce_eager,
        "enable_sleep_mode": True,
        "kv_cache_dtype": config.kv_cache_dtype,
        # It shares buffers by CUDA IPC, which needs fixed segments. It does so only while the engine starts.
        "disable_custom_all_reduce": not config.custom_all_reduce,
    }


def _chooses_graph_sizes(options: dict[str, Any]) -> bool:
    """Whether the user sets the CUDA graphs' sizes. vLLM takes them at two levels, and refuses a second setting."""
    levels = options, options.get("compilation_config") or {}
    return any(
        level.get(name) for level in levels for name in ("cudagraph_capture_sizes", "max_cudagraph_capture_size")
    )


def _cpu_options(architecture: Architecture, config: RolloutConfig, dtype: torch.dtype, length: int) -> dict[str, Any]:
    token_bytes = 2 * architecture.kv_heads * architecture.head_size * dtype.itemsize
    layer_bytes = (length + 2 * CPU_BLOCK_TOKENS) * token_bytes  # rounded up, and vLLM's one null block
    if net := architecture.delta_net:  # a block grows to the size of a state, of which a sequence has up to two
        layer_bytes += 12 * (net.value_width * net.key_size + net.conv_width * net.conv_size)
    sequence_bytes = architecture.layers * layer_bytes
    cache_bytes = max(min(config.max_sequences * sequence_bytes, CPU_CACHE_LIMIT_BYTES), sequence_bytes)
    return {
        "kv_cache_memory_bytes": cache_bytes,
        "block_size": CPU_BLOCK_TOKENS,
        "enforce_eager": True,
        # To cache a recurrent state, vLLM runs a prompt in pieces. With a seed, it cannot do that on a CPU.
        "enable_prefix_caching": not architecture.delta_net,
    }


def _require_cpu_ops() -> None:
    from vllm.platforms import current_platform

    current_platform.import_kernels()
    if not hasattr(torch.ops._C, "init_cpu_memory_env"):
        raise UserError("this build of vLLM needs a GPU, and none is visible. Set rollout.engine=embedded")


@contextmanager
def _process_state_kept() -> Iterator[None]:
    """Undo vLLM's reseeding of the global generators, and the variables that our child processes would inherit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with torch.random.fork_rng(devices), _variables_kept("RANK", "LOCAL_WORLD_SIZE", "LD_PRELOAD"):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


@contextmanager
def expandable_segments_afterwards() -> Iterator[None]:
    """Turn expandable segments off while vLLM allocates its sleep pool, and then on unless the user has decided.

    With fixed segments, a few live tensors keep the trainer's freed memory from the driver, and vLLM cannot wake.
    """
    settings = next(filter(None, map(os.environ.get, ALLOCATOR_VARIABLES)), "")
    others = [part for part in settings.split(",") if part and "expandable_segments" not in part]
    if "cudaMallocAsync" in settings:  # that allocator has no segments
        yield
        return
    with _variables_kept(*ALLOCATOR_VARIABLES):
        for name in ALLOCATOR_VARIABLES:
            os.environ.pop(name, None)  # or vLLM turns them on again half-way
        torch._C._accelerator_setAllocatorSettings(",".join([*others, "expandable_segments:False"]))
        yield
    decided = "expandable_segments" in settings
    torch._C._accelerator_setAllocatorSettings(settings if decided else ",".join([*others, "expandable_segments:True"]))


@contextmanager
def _variables_kept(*names: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)
