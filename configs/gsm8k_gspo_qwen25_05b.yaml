# GSPO on GSM8K. A sequence's ratio stays far closer to 1 than a token's, hence the narrow clip.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
algorithm:
  loss: gspo
  aggregation: seq-mean-token-mean
  clip_low: 3e-4
  clip_high: 4e-4
  kl_loss_coef: 0.0
trainer:
  output_dir: outputs/gsm8k_gspo_qwen25_05b
