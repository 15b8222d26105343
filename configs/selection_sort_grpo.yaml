# The flagship of docs/flagship.md, for one GPU. It starts where `rlmega sft --config selection_sort_sft` ends.
model:
  path: outputs/selection_sort_sft
data:
  train_files: [data/selection_sort/train.parquet]
  val_files: [data/selection_sort/test.parquet]
  prompts_per_step: 32
  max_prompt_tokens: 64
rollout:
  samples_per_prompt: 8
  max_response_tokens: 256
  memory_fraction: 0.3
actor:
  lr: 1.5e-5
  tokens_per_microbatch: 16384
trainer:
  steps: 100
  validate_every: 10
  save_every: 0
  output_dir: outputs/selection_sort_grpo
