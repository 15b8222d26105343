# GRPO on GSM8K for Qwen2.5-0.5B-Instruct, on one GPU or more. `rlmega data gsm8k` writes the data.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train_files: [data/gsm8k/train.parquet]
  val_files: [data/gsm8k/test.parquet]
  prompts_per_step: 256
  max_prompt_tokens: 512
  epochs: 15
rollout:
  backend: sglang
  samples_per_prompt: 5
  max_response_tokens: 512
  memory_fraction: 0.7
algorithm:
  advantage: grpo
  kl_loss_coef: 0.001
  updates_per_step: 4
actor:
  lr: 1e-6
trainer:
  validate_every: 10
  output_dir: outputs/gsm8k_grpo_qwen25_05b
