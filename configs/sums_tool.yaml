# PRIME teaches the model of `sums_sft` to call the Python tool.
extends: parts/sums.yaml
run: {dir: runs/sums/tool, total_steps: 60, eval_every_steps: 5, max_idle_steps: 0}  # it may solve the task
algorithm: {name: prime, reward_dpo_coef: 1}
actor: {lr: 3e-4}
reward_model: {lr: 3e-4, update: after}
rollout: {engine: embedded, n: 4, max_sequences: 512}
eval: {temperature: 0, max_prompts: 300}
reward: {workers: 1}
tracking: {samples_every_steps: 5}
