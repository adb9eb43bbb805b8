# DAPO at the paper's settings: Qwen2.5-32B on DAPO-Math-17k, on 16 nodes of 8 H100s.
# The data needs the `datasets` extra. Its files repeat each training problem about 100 times and each AIME problem
# 32 times; here the copies are dropped, and run.total_epochs and eval.n stand for them.
run: {dir: runs/dapo_32b, total_epochs: 100, eval_every_steps: 5}
model: {path: Qwen/Qwen2.5-32B, dtype: bfloat16}
algorithm:
  name: dapo
  oversample_factor: 30.0
  overlong_buffer: {enable: true, len: 4096, penalty_factor: 1.0}  # shorten it along with data.max_response_length
data:
  train_files: ["hf:BytedTsinghua-SIA/DAPO-Math-17k@train"]
  val_files: ["hf:BytedTsinghua-SIA/AIME-2024@train"]
  drop_duplicates: true
  prompts_per_step: 512
  max_prompt_length: 2048
  max_response_length: 20480
actor:
  lr: 1e-6
  warmup_steps: 10
  weight_decay: 0.1
  grad_clip: 1.0
  prompts_per_update: 32
  clip_ratio_low: 0.2
  clip_ratio_high: 0.28
  clip_ratio_c: 10.0
  loss_agg_mode: token-mean
  max_tokens_per_micro_batch: 22528
eval: {n: 32, temperature: 1.0, top_p: 0.7}
checkpoint: {every_steps: 5}

cluster: {nodes: 16, gpus_per_node: 8, stop_margin_seconds: 3600}
parallel: {tensor: 8, pipeline: 2}
rollout: {n: 16, tensor_parallel: 4, gpu_memory_utilization: 0.75}
offload: {gradients: true}  # 128 GPUs share the optimizer state, so it can stay on them
