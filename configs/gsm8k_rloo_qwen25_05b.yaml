# RLOO on GSM8K: each response against the mean of the others to its prompt, with the KL in the reward.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
algorithm:
  advantage: rloo
  kl_loss_coef: 0.0
  kl_reward_coef: 0.001
trainer:
  output_dir: outputs/gsm8k_rloo_qwen25_05b
