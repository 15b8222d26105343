# GRPO on GSM8K for Qwen3-30B-A3B, laid out for 2 nodes of 8 x 80 GB. It has not been run at that size.
# docs/scaling.md estimates its memory.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
model:
  path: Qwen/Qwen3-30B-A3B
data:
  prompts_per_step: 512
rollout:
  samples_per_prompt: 8
  max_response_tokens: 4096
  max_staleness: 4
  tp: 4
parallel:
  tp: 2
  ep: 8
  etp: 1
actor:
  tokens_per_microbatch: 16384
  recompute: true
  replay_routing: true
trainer:
  output_dir: outputs/gsm8k_grpo_qwen3_30b_a3b
