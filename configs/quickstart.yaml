# SmolLM2-135M learns to answer small sums within 12 tokens. It needs no GPU and no data files.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: [builtin:sums/train]
  val_files: [builtin:sums/test]
  prompts_per_step: 8
  max_prompt_tokens: 64
rollout:
  backend: embedded
  samples_per_prompt: 8
  max_response_tokens: 12
reward:
  workers: 1
actor:
  lr: 1e-5
  tokens_per_microbatch: 1024
trainer:
  steps: 10
  validate_every: 5
  output_dir: outputs/quickstart
