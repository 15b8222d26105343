# SmolLM2-135M learns from SmolLM2-360M on its own responses to GSM8K's prompts, with no reward.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train_files: [data/gsm8k/train.parquet]
  val_files: [data/gsm8k/test.parquet]
  prompts_per_step: 256
rollout:
  max_response_tokens: 256
  val:
    temperature: 1.0  # so that the held-out KL is that of the model's own samples
algorithm:
  loss: none
  distill_coef: 1.0
actor:
  lr: 1e-4
trainer:
  steps: 20
  output_dir: outputs/gsm8k_distill_smollm2_135m
