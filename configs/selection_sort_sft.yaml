# For `rlmega sft`: the start of the flagship. `rlmega data selection_sort` writes the data.
# The model sees 48 worked lists. It then sorts some lists, and leaves RL most to learn.
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train_files: [data/selection_sort/sft.parquet]
  prompts_per_step: 4
sft:
  max_tokens: 320
actor:
  lr: 1e-4
  lr_schedule: cosine
  tokens_per_microbatch: 1024
trainer:
  steps: 12
  output_dir: outputs/selection_sort_sft
