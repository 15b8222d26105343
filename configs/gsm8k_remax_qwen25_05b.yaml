# ReMax on GSM8K: each response against the greedy one to its prompt.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
rollout:
  samples_per_prompt: 4
algorithm:
  advantage: remax
  kl_loss_coef: 0.0
  kl_reward_coef: 0.001
trainer:
  output_dir: outputs/gsm8k_remax_qwen25_05b
