model:
  path: actor
  dtype: fp32
  trust_remote_code: false
data:
  train_files: []
  val_files: []
  prompts_per_step: 1024
  max_prompt_tokens: 512
  overlong: error
  shuffle: true
  epochs: 30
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
  bucket_mib: 2048
  embedded_batch: 64
  dump: false
  replay_dir: replay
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
algorithm:
  advantage: gae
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
  kl_reward_coef: 0.05
  kl_reward_estimator: k1
  kl_target: 0.01
  kl_horizon: 20
  updates_per_step: 1
  epochs: 1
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
  tokens_per_microbatch: 16384
  recompute: false
  share_prompts: true
  layers: auto
  transformer_overrides: {}
critic:
  lr: 0.001
  lr_schedule: constant
  lr_warmup_steps: 0
  min_lr: 0.0
  weight_decay: 0.01
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_eps: 1.0e-08
  grad_clip: 1.0
  tokens_per_microbatch: 16384
  recompute: false
  share_prompts: true
  layers: auto
  transformer_overrides: {}
  path: critic
trainer:
  steps: 2
  output_dir: run
  validate_every: 0
  save_every: 0
  keep_checkpoints: 2
  keep_best: true
  save_hf: false
  critic_warmup: 0
  seed: 0
  loggers: []
  project: rlmega
