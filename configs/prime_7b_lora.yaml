# PRIME at 7B on one H100, with policy and reward model as LoRA adapters on the reference.
# The rates are ten times those of `prime_7b`, and untuned. A step has a quarter of its prompts.
extends: prime_7b
run: {dir: runs/prime_7b_lora}
lora: {rank: 32, alpha: 32}
data: {prompts_per_step: 64}
actor: {lr: 5e-6, prompts_per_update: 16, max_tokens_per_micro_batch: 4096}
reward_model: {lr: 1e-5, prompts_per_update: 16}

cluster: {nodes: 1, gpus_per_node: 1}
parallel: {tensor: 1}
rollout: {gpu_memory_utilization: 0.6, max_sequences: 256}
offload: {optimizer: false, reference: false, reward_model: false}
