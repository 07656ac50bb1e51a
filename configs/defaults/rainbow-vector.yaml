# What `purerl train rainbow env=...` starts from when observations are not images
steps: 100_000
num_envs: 16
agent:
  learning_rate: {type: linear, start: 2e-3, end: 1e-4, over: 1, unit: run}
  optimizer: {type: adam, eps: 1e-5}
  rollout_length: 4
  widths: [64, 64]
  layer_norm: true
  normalize_obs: true
  warmup: 5_000
  epsilon: {type: linear, start: 1, end: 0.03, over: 0.3, unit: run}  # noisy layers alone dither
  noise_span: 64
  updates_per_step: 0.125
  target_period: 250
  n_step: 8
  beta: {type: linear, start: 0.4, end: 1, over: 1, unit: run}
  min_return: -150  # rewards of about 1 a step; discounted returns have to lie between these
  max_return: 150
