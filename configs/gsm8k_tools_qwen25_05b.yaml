# GRPO on GSM8K with a calculator. Run it from a checkout, or give the path of your copy of the tool.
defaults:
  - gsm8k_grpo_qwen25_05b
  - _self_
data:
  max_prompt_tokens: 768
rollout:
  max_response_tokens: 1024
  tools:
    functions: [examples/calculator.py:calculator]
trainer:
  output_dir: outputs/gsm8k_tools_qwen25_05b
