"""What a rollout engine holds on one rank while it is awake."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from prime_megatron.kernels.sizes import DECODE_STEPS, PREFILL_TOKENS, round_up_coarsely
from prime_megatron.models.architecture import Architecture
from prime_megatron.models.layer import Attention, DeltaNet
from prime_megatron.plan.job import Job
from prime_megatron.plan.state import parameter_count

VLLM_PREFILL_TOKENS = 16384  # the most in one forward pass
VLLM_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class EngineMemory:
    weights: int
    activations: int
    kv_cache: int
    cached_tokens: int
    """How many tokens the cache holds, if they are those of the longest sequences."""


def engine_memory(job: Job) -> EngineMemory:
    return _vllm(job) if job.engine == "vllm" and job.device.is_gpu else _embedded(job)


def cache_bytes(job: Job, tokens: float, sequences: float) -> float:
    """Return what so many sequences, of `tokens` in all, take in a rank's cache: keys, values and recurrent states.

    vLLM forgets the keys that have left a sliding window. The embedded engine keeps them.
    """
    total, token_bytes = 0.0, _token_bytes(job)
    for attention in (layer.attention for layer in job.policy.stack):
        if isinstance(attention, DeltaNet):
            total += sequences * _state_bytes(job, attention)
        elif attention.window and job.engine == "vllm":
            total += min(tokens, sequences * attention.window) * token_bytes
        else:
            total += tokens * token_bytes
    return total


def _token_bytes(job: Job) -> int:
    """Return a token's bytes in one attention layer. vLLM copies KV heads when it has more ranks than heads."""
    itemsize = 1 if job.engine == "vllm" and job.config.rollout.kv_cache_dtype == "fp8" else job.itemsize
    return 2 * max(job.policy.kv_heads // job.engine_size, 1) * job.policy.head_size * itemsize


def _state_bytes(job: Job, net: DeltaNet) -> int:
    """Return a sequence's bytes in one DeltaNet layer: a float32 memory, and the convolution's last inputs."""
    return (4 * net.key_size * net.value_width + (net.conv_size - 1) * net.conv_width * job.itemsize) // job.engine_size


def _block_bytes(job: Job) -> int:
    """Return the size of a block in vLLM. It serves as many layers as the rarest kind has, and can hold a state."""
    shape = job.policy
    kinds = Counter(each.attention.window if isinstance(each.attention, Attention) else 0 for each in shape.stack)
    of_keys = (_option(job, "block_size") or VLLM_BLOCK_TOKENS) * _token_bytes(job)
    return min(kinds.values()) * max(of_keys, _state_bytes(job, shape.delta_net) if shape.delta_net else 0)


def _vllm(job: Job) -> EngineMemory:
    """vLLM takes its share of the GPU, and whatever the model leaves of that becomes KV cache."""
    rollout, shape = job.config.rollout, job.policy
    split = rollout.tensor_parallel
    weights = parameter_count(shape) * job.itemsize // split
    prefill_tokens = _option(job, "max_num_batched_tokens") or VLLM_PREFILL_TOKENS
    prefill = prefill_tokens * (4 * shape.hidden_size + 3 * _mlp_width(shape) // split) * job.itemsize
    activations = max(prefill, 32 * rollout.max_sequences * shape.vocab_size)  # sampling sorts float32 logits
    cache = max(int(rollout.gpu_memory_utilization * job.device.total_bytes) - weights - activations, 0)
    if blocks := _option(job, "num_gpu_blocks_override"):
        cache = blocks * _block_bytes(job)
    else:
        cache = _option(job, "kv_cache_memory_bytes") or cache
    longest = job.config.max_length
    return EngineMemory(weights, activations, cache, cache * longest // int(cache_bytes(job, longest, 1)))


def _option(job: Job, name: str) -> int | None:
    """A size in `rollout.vllm_options`. vLLM itself refuses one that is not a positive whole number."""
    value = job.config.rollout.vllm_options.get(name)
    return value if isinstance(value, int) and value > 0 else None


def _embedded(job: Job) -> EngineMemory:
    """A whole model on every rank, and a cache that grows with the rows. A group's rows share its prompt."""
    data, shape, size = job.config.data, job.policy, job.itemsize
    weights = parameter_count(shape) * size
    if shape.tied_embeddings and not job.device.is_gpu:  # the head is a packed copy
        weights += shape.vocab_size * shape.hidden_size * size
    rows, groups = _running(job)
    row_step, group_step, length_step = DECODE_STEPS[job.device.kind]
    rows, groups = round_up_coarsely(rows, row_step), round_up_coarsely(groups, group_step)
    prompt, response = (round_up_coarsely(n, length_step) for n in (data.max_prompt_length, data.max_response_length))
    tokens = rows * response + groups * prompt
    embedded = replace(job, engine="embedded")
    cache = int(cache_bytes(embedded, tokens, rows + groups))

    prefill_tokens = min(max(PREFILL_TOKENS, prompt), groups * prompt)
    if job.config.rollout.max_staleness or job.config.rollout.has_environment:  # begun responses are run again
        prefill_tokens = max(PREFILL_TOKENS, prompt + response)
    prefill = prefill_tokens * (4 * shape.hidden_size + 4 * _mlp_width(shape)) * size
    decode = rows * (shape.vocab_size * (size + 4) + 4 * shape.heads * (prompt + response) * size)
    regrown_layer = tokens * _token_bytes(embedded)
    return EngineMemory(weights, max(prefill, decode, regrown_layer), cache, tokens)


def _mlp_width(shape: Architecture) -> int:
    """Return the width of a token's activations in the MLP. A token is copied for each of its experts."""
    if mixture := shape.mixture:
        return mixture.per_token * (mixture.size + shape.hidden_size) + mixture.shared_size
    return shape.mlp_size


def _running(job: Job) -> tuple[int, int]:
    """The most responses, and prompts, that one rank generates at a time, in training or in evaluation."""
    config = job.config
    wanted = config.data.prompts_per_step
    ahead = config.rollout.look_ahead(wanted, wanted, job.device.is_gpu)
    drawn = min(wanted + ahead, config.algorithm.max_prompts_drawn(wanted)) + config.rollout.max_staleness * wanted
    orders = [(drawn, config.rollout.n)]
    if config.data.val_files:
        orders.append((config.eval.max_prompts or job.engine_ranks * config.rollout.max_sequences, config.eval.n))
    running = [
        (min(math.ceil(prompts / job.engine_ranks) * n, config.rollout.max_sequences), n) for prompts, n in orders
    ]
    return max((rows, rows if config.rollout.has_environment else math.ceil(rows / n)) for rows, n in running)
