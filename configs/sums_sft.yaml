# For `rlmega sft`: SmolLM2-135M is shown small sums with their answers. It needs no GPU and no data files.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: [builtin:sums/train]
  val_files: [builtin:sums/test]
  prompts_per_step: 16
sft:
  response_key: reward_model.ground_truth
  max_tokens: 64
actor:
  lr: 2e-5
  tokens_per_microbatch: 1024
trainer:
  steps: 4
  output_dir: outputs/sums_sft
