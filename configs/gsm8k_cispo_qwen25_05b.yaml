# CISPO on GSM8K, with the weight clipped from above only.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
algorithm:
  loss: cispo
  clip_low: 1.0
  clip_high: 0.28
  kl_loss_coef: 0.0
trainer:
  output_dir: outputs/gsm8k_cispo_qwen25_05b
