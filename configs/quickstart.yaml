# PRIME on a small chat model and built-in arithmetic word problems: a few minutes on two CPU cores.
extends: parts/arithmetic.yaml
run: {dir: runs/quickstart}
algorithm:
  name: prime
  oversample_factor: 3.0
  filter_truncated: false  # at first most responses run into the length limit, and no group would pass
  reward_dpo_coef: 1.0  # a reward model that has seen a few hundred responses is mostly noise
reward_model: {lr: 2e-5, update: after}
