# The task, the tool and the sizes that the sums presets share.
model: {path: runs/sums/sft/model, dtype: float32}
data:
  train_files: [builtin:sums]
  val_files: [builtin:sums/test]
  prompts_per_step: 16
  max_prompt_length: 24
  max_response_length: 48
rollout: {environment: python, max_turns: 2}
checkpoint: {every_steps: 0, keep: 1}
