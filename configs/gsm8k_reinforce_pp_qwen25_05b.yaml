# REINFORCE++ on GSM8K: returns whitened over the whole step, with the KL in the reward.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
algorithm:
  advantage: reinforce++
  kl_loss_coef: 0.0
  kl_reward_coef: 0.001
trainer:
  output_dir: outputs/gsm8k_reinforce_pp_qwen25_05b
