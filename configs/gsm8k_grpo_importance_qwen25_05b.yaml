# GRPO on GSM8K with truncated importance weights, which correct for the gap between SGLang and the trainer.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
algorithm:
  importance:
    mode: truncate
    level: token
    high: 2.0
trainer:
  output_dir: outputs/gsm8k_grpo_importance_qwen25_05b
