# PPO on GSM8K for Qwen2.5-0.5B-Instruct, on one GPU or more. The critic starts from the same model.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
rollout:
  samples_per_prompt: 1
algorithm:
  advantage: gae
  kl_loss_coef: 0.0
  kl_reward_coef: 0.001
critic:
  lr: 1e-5
trainer:
  output_dir: outputs/gsm8k_ppo_qwen25_05b
