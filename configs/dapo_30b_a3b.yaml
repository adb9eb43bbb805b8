# DAPO on a mixture of experts: Qwen3-30B-A3B-Base on DAPO-Math-17k, on 4 nodes of 8 H100s.
# The algorithm's settings are those of `dapo_32b`, with half its prompts and shorter responses.
# It follows no paper, so it takes what `plan` estimates to be fastest: partial rollouts, and an FP8 KV cache.
extends: dapo_32b
run: {dir: runs/dapo_30b_a3b}
# Recomputing nothing would save 3% more, but leave no room for a rank whose experts get more than their share.
model: {path: Qwen/Qwen3-30B-A3B-Base, recompute_activations: selective}
algorithm: {overlong_buffer: {len: 2048}}
data: {prompts_per_step: 256, max_response_length: 8192}
actor: {max_tokens_per_micro_batch: 20480}
rollout: {n: 8, max_staleness: 2, tensor_parallel: 4, gpu_memory_utilization: 0.6, max_sequences: 512, kv_cache_dtype: fp8}

cluster: {nodes: 4}
parallel: {tensor: 2, pipeline: 1, expert: 8}
