# For `rlmega sft`: LoRA on GSM8K's worked answers, with each row split over two GPUs. It needs an even number of them.
defaults: [gsm8k_sft_qwen25_05b]
parallel:
  cp: 2
actor:
  lr: 1e-4
  lora: {rank: 32, alpha: 16, targets: [all-linear]}
trainer:
  output_dir: outputs/gsm8k_sft_lora_qwen25_05b
