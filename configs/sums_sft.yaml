# For `sft`: a two-layer model learns to answer sums, and now and then to ask Python.
extends: parts/sums.yaml
run: {dir: runs/sums/sft, total_steps: 1500, eval_every_steps: 250}
model: {path: builtin:sums}
data: {prompts_per_step: 32}
actor: {lr: 5e-3, adam_beta2: 0.98, weight_decay: 0.05, warmup_steps: 30, lr_schedule: cosine}
