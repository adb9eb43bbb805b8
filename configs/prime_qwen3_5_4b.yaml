# PRIME with 16k responses: Qwen3.5-4B on DAPO-Math-17k, on one node of 8 H100s.
# It follows no paper: the algorithm's settings are those of `prime_7b`, with half as many prompts and groups of 8.
# The data needs the `datasets` extra, and the Gated DeltaNet layers need flash-linear-attention, which the image has.
extends: prime_7b
run: {dir: runs/prime_qwen3_5_4b, total_epochs: 4}
model: {path: Qwen/Qwen3.5-4B, recompute_activations: selective}
data:
  train_files: ["hf:BytedTsinghua-SIA/DAPO-Math-17k@train"]
  val_files: ["hf:BytedTsinghua-SIA/AIME-2024@train"]
  drop_duplicates: true
  prompts_per_step: 128
  max_prompt_length: 2048
  max_response_length: 16384
actor: {prompts_per_update: 32, max_tokens_per_micro_batch: 18432}
reward_model: {prompts_per_update: 32}
eval: {n: 8, temperature: 1.0}

rollout: {n: 8, max_sequences: 256}
