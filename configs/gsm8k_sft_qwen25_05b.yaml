# For `rlmega sft`: Qwen2.5-0.5B-Instruct on GSM8K's worked answers. `rlmega data gsm8k` writes the data.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train_files: [data/gsm8k/train.parquet]
  val_files: [data/gsm8k/test.parquet]
  prompt_key: extra_info.question
  prompts_per_step: 256
  epochs: 2
sft:
  response_key: extra_info.answer
actor:
  lr: 1e-5
  lr_schedule: cosine
  lr_warmup_steps: 5
trainer:
  validate_every: 10
  output_dir: outputs/gsm8k_sft_qwen25_05b
