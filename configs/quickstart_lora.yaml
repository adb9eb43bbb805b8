# The quickstart with LoRA: policy and reward model are two adapters on one frozen model.
extends: quickstart
run: {dir: runs/quickstart_lora}
lora: {rank: 16}
actor: {lr: 3e-4}
reward_model: {lr: 2e-4}
