# GRPO with LoRA on GSM8K for Qwen2-7B-Instruct, on one 80 GB card.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
model:
  path: Qwen/Qwen2-7B-Instruct
data:
  prompts_per_step: 128
actor:
  lr: 1e-5
  tokens_per_microbatch: 6144 # activations take about 5 MB a token, beside 15 GB of frozen weights
  lora:
    rank: 32
    alpha: 32
trainer:
  output_dir: outputs/gsm8k_grpo_lora_qwen2_7b
