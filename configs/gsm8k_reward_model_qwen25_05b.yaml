# GRPO on GSM8K, with a reward model's opinion added to the check of the answer. It has not been run with these weights.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
reward:
  model:
    path: Skywork/Skywork-Reward-V2-Qwen3-0.6B
    weight: 0.05
trainer:
  output_dir: outputs/gsm8k_reward_model_qwen25_05b
