# GRPO on GSM8K for Llama-3.3-70B-Instruct, laid out for 4 nodes of 8 x 80 GB. It has not been run at that size.
# docs/scaling.md estimates its memory. The model is gated: accept its licence on the hub, and log in.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
model:
  path: meta-llama/Llama-3.3-70B-Instruct
data:
  prompts_per_step: 512
rollout:
  samples_per_prompt: 8
  max_response_tokens: 1024
  tp: 8
parallel:
  tp: 8
  pp: 4
actor:
  tokens_per_microbatch: 16384
  recompute: true
trainer:
  output_dir: outputs/gsm8k_grpo_llama3_70b
