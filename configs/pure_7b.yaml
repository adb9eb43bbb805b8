# PURE at the paper's settings: Qwen2.5-7B on MATH with process and outcome rewards, on one node of 8 H100s.
# The data needs the `datasets` extra. Every problem here has its answer; the authors' best run kept a tenth of them.
run: {dir: runs/pure_7b, total_steps: 500, eval_every_steps: 25}
model: {path: Qwen/Qwen2.5-7B, dtype: bfloat16}
algorithm:
  name: pure
  process_reward_coef: 1.0
  verifiable_reward_coef: 1.0
  kl_coef: 0.001
  mask_step_separators: true
data:
  train_files: ["hf:DigitalLearningGmbH/MATH-lighteval@train"]
  val_files: ["hf:HuggingFaceH4/MATH-500@test"]
  prompts_per_step: 64
  max_prompt_length: 1024
  max_response_length: 7168
actor: {lr: 1e-6, max_tokens_per_micro_batch: 8192}
# This PRM reads 4,096 tokens. Later steps are read in windows that keep the question.
reward_model: {path: jinachris/PURE-PRM-7B, credit_assignment: 0.1}
eval: {temperature: 0.0}

cluster: {nodes: 1, gpus_per_node: 8}
parallel: {tensor: 2}
rollout: {n: 8, tensor_parallel: 1, gpu_memory_utilization: 0.6}
offload: {reference: true, reward_model: true}
