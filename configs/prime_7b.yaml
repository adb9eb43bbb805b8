# PRIME at the paper's settings: Eurus-2-7B-SFT on math and code, on one node of 8 H100s.
# The data needs the `datasets` extra, and its code problems a sandbox (`prime-megatron doctor` checks that).
run: {dir: runs/prime_7b, total_epochs: 1, eval_every_steps: 16}
model: {path: PRIME-RL/Eurus-2-7B-SFT, dtype: bfloat16}
algorithm: {name: prime, oversample_factor: 4.0, accuracy_lower_bound: 0.2, accuracy_upper_bound: 0.8}
data:
  train_files: ["hf:PRIME-RL/Eurus-2-RL-Data@train"]
  val_files: ["hf:PRIME-RL/Eurus-2-RL-Data@validation"]
  prompts_per_step: 256
  max_prompt_length: 1024
  max_response_length: 3072
  drop_unanswered: true  # some code problems have no tests
actor: {lr: 5e-7, prompts_per_update: 64, max_tokens_per_micro_batch: 8192}
reward_model: {lr: 1e-6, prompts_per_update: 64, grad_clip: 10.0, weight_decay: 0.0, beta_train: 0.05, update: after}
eval: {temperature: 0.0}

cluster: {nodes: 1, gpus_per_node: 8}
parallel: {tensor: 2}
rollout: {n: 4, tensor_parallel: 1, gpu_memory_utilization: 0.7, max_sequences: 512}
offload: {optimizer: true, reference: true, reward_model: true}
