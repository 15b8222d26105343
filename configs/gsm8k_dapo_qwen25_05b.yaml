# DAPO on GSM8K: clip-higher, the overlong penalty and dynamic sampling, with a token-mean loss and no KL.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
rollout:
  samples_per_prompt: 8
algorithm:
  clip_high: 0.28
  dual_clip: 10.0
  kl_loss_coef: 0.0
  overlong_buffer: 128
  refill_rounds: 4
trainer:
  output_dir: outputs/gsm8k_dapo_qwen25_05b
