# GRPO on Geometry3K for Qwen2.5-VL-3B-Instruct, laid out for 8 GPUs. It has not been run at that size.
# `rlmega data geo3k` writes the data.
model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
data:
  train_files: [data/geo3k/train.parquet]
  val_files: [data/geo3k/test.parquet]
  prompts_per_step: 512
  max_prompt_tokens: 2048  # room for an image of 1,280 tokens, the most that the default pixel limit gives
  epochs: 15
rollout:
  backend: sglang
  samples_per_prompt: 5
  max_response_tokens: 2048
  max_staleness: 2
  memory_fraction: 0.6
algorithm:
  advantage: grpo
  kl_loss_coef: 0.01
  updates_per_step: 4
parallel:
  tp: 2
  pp: 4
  first_stage_layers: 6  # of 36: that stage runs the tower too
actor:
  lr: 1e-6
  tokens_per_microbatch: 12288  # a whole group, so that its image is encoded once
trainer:
  validate_every: 5
  output_dir: outputs/geo3k_grpo_qwen25_vl_3b
