# The resolved config. rlmega writes this file anew at every start.
model:
  path: model
  dtype: bf16
  trust_remote_code: false
data:
  train_files:
  - rows.jsonl
  val_files: []
  prompts_per_step: 2
  max_prompt_tokens: 512
  max_image_pixels: 1003520
  overlong: error
  shuffle: true
  epochs: 4
  prompt_key: prompt
  chat_template: null
  chat_template_kwargs: {}
rollout:
  backend: auto
  samples_per_prompt: 1
  max_response_tokens: 512
  temperature: 1.0
  top_p: 1.0
  top_k: -1
  tp: 1
  memory_fraction: 0.5
  offload: auto
  bucket_mib: 2048
  embedded_batch: 64
  dump: false
  replay_dir: null
  function: null
  tools:
    functions: []
    max_turns: 8
    timeout_s: 30.0
    max_output_chars: 2000
  val:
    samples_per_prompt: 1
    temperature: 0.0
    top_p: 1.0
    top_k: -1
  sglang:
    python: null
    args: {}
    timeout_s: 900.0
    restarts: 3
reward:
  function: null
  kwargs: {}
  timeout_s: 30.0
  workers: 4
  model:
    path: null
    weight: 1.0
    alone: false
    max_tokens: 4096
algorithm:
  advantage: grpo
  normalize_std: true
  gamma: 1.0
  lam: 1.0
  loss: ppo
  aggregation: token-mean
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: 3.0
  value_clip: 0.5
  entropy_coef: 0.0
  kl_loss_coef: 0.0
  kl_loss_estimator: k3
  kl_reward_coef: 0.0
  kl_reward_estimator: k1
  kl_target: null
  kl_horizon: 10000
  updates_per_step: 1
  epochs: 1
  overlong_buffer: 0
  overlong_penalty: 1.0
  refill_rounds: 0
  importance:
    mode: none
    level: token
    low: 0.0
    high: 2.0
sft:
  response_key: response
  messages_key: messages
  max_tokens: 16
parallel:
  tp: 1
  pp: 1
  vpp: null
  cp: 1
  ep: 1
  etp: null
  first_stage_layers: null
  last_stage_layers: null
actor:
  lr: 0.001
  lr_schedule: constant
  lr_warmup_steps: 0
  min_lr: 0.0
  weight_decay: 0.01
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_eps: 1.0e-08
  grad_clip: 1.0
  tokens_per_microbatch: auto
  recompute: false
  share_prompts: true
  freeze_vision_tower: false
  layers: auto
  transformer_overrides: {}
  lora:
    rank: 0
    alpha: 16.0
    targets:
    - all-linear
    exclude: []
critic:
  lr: 1.0e-05
  lr_schedule: constant
  lr_warmup_steps: 0
  min_lr: 0.0
  weight_decay: 0.01
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_eps: 1.0e-08
  grad_clip: 1.0
  tokens_per_microbatch: auto
  recompute: false
  share_prompts: true
  freeze_vision_tower: false
  layers: auto
  transformer_overrides: {}
  lora:
    rank: 0
    alpha: 16.0
    targets:
    - all-linear
    exclude: []
  path: null
trainer:
  steps: 3
  output_dir: sft
  validate_every: 0
  save_every: 2
  keep_checkpoints: 2
  keep_best: true
  save_hf: false
  critic_warmup: 0
  seed: 1
  loggers: []
  project: rlmega
