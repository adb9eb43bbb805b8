# For `train-prm`: a step PRM on worked solutions to the quickstart's problems, which `quickstart_pure` then uses.
extends: quickstart
run: {dir: runs/quickstart_prm, total_steps: 50}
data: {train_files: [builtin:steps], val_files: [builtin:steps/test]}
reward_model: {prompt: question}
prm_training:
  solutions_per_step: 16
  max_tokens_per_micro_batch: 1024
  head_steps: 10
  head_lr: 1e-3
  lr: 1e-4
  warmup_steps: 4
  lr_schedule: cosine
eval: {max_prompts: null}
