# PRIME on a small chat model and built-in arithmetic word problems: a few minutes on two CPU cores.
run: {dir: runs/quickstart, total_steps: 12, eval_every_steps: 0}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
algorithm:
  name: prime
  oversample_factor: 3.0
  filter_truncated: false  # at first most responses run into the length limit, and no group would pass
  reward_dpo_coef: 1.0  # a reward model that has seen a few hundred responses is mostly noise
data:
  train_files: [builtin:arithmetic]
  val_files: [builtin:arithmetic/test]
  prompts_per_step: 8
  max_prompt_length: 128
  max_response_length: 32
rollout: {n: 4, max_sequences: 128}
eval: {n: 1, max_prompts: 128}
reward: {math_answer: last_number}
actor: {lr: 3e-5, max_tokens_per_micro_batch: 1024}
reward_model: {lr: 2e-5, update: after}
checkpoint: {keep: 1}
