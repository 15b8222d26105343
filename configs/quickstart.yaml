# SmolLM2-135M learns to sort four digits, and is validated on sets of digits that it has not seen.
# It needs no GPU and no data files.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: [builtin:sorting/train]
  val_files: [builtin:sorting/test]
  prompts_per_step: 8
  max_prompt_tokens: 96
rollout:
  backend: embedded
  samples_per_prompt: 8
  max_response_tokens: 12
reward:
  workers: 1
actor:
  lr: 2e-5
  tokens_per_microbatch: 1024
trainer:
  steps: 10
  validate_every: 10
  output_dir: outputs/quickstart
