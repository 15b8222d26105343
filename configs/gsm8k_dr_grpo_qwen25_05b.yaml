# Dr. GRPO on GSM8K: GRPO that divides neither by a group's deviation nor by a response's length.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
algorithm:
  normalize_std: false
  aggregation: seq-mean-token-sum-norm
  kl_loss_coef: 0.0
trainer:
  output_dir: outputs/gsm8k_dr_grpo_qwen25_05b
