# An untrained two-layer model learns the way out of a maze, from the environment's grade alone. About a minute.
run: {dir: runs/maze, total_steps: 15, eval_every_steps: 5, max_idle_steps: 0}  # it may solve the task
model: {path: builtin:maze, dtype: float32}
data:
  train_files: [builtin:maze]
  val_files: [builtin:maze]  # every start: the task is to learn this one maze
  prompts_per_step: 8
  max_prompt_length: 4
  max_response_length: 32
rollout: {environment: maze, max_turns: 12, stop: [up, down, left, right], engine: embedded, n: 8}
algorithm: {name: grpo, advantage: dr_grpo, kl_coef: 0}
credit:
  turns: {source: turns}
actor: {lr: 1e-2}
eval: {temperature: 0}
checkpoint: {every_steps: 0, keep: 1}
