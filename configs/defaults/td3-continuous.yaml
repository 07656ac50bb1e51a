# What `purerl train td3 env=...` starts from when observations are not images
steps: 100_000
num_envs: 8
agent:
  learning_rate: {type: linear, start: 2e-3, end: 3e-4, over: 1, unit: run}
  rollout_length: 2
  widths: [128, 128]
  layer_norm: true
  normalize_obs: true
  warmup: 4_000
  warmup_span: 64
  n_step: 3
  batch_size: 128
  updates_per_step: 0.5
  tau: 0.02
  exploration_noise: 0.2
