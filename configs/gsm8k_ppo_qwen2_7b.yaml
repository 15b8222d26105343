# PPO on GSM8K for Qwen2-7B-Instruct, laid out for one node of 8 x 80 GB. It has not been run at that size.
defaults:
  - gsm8k_ppo_qwen25_05b
  - _self_
model:
  path: Qwen/Qwen2-7B-Instruct
data:
  prompts_per_step: 1024
rollout:
  max_response_tokens: 1024
parallel:
  tp: 2
actor:
  tokens_per_microbatch: 8192
critic:
  tokens_per_microbatch: 8192
trainer:
  output_dir: outputs/gsm8k_ppo_qwen2_7b
