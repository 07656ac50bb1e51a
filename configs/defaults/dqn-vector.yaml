# What `purerl train dqn env=...` starts from when observations are not images
steps: 200_000
num_envs: 8
agent:
  gamma: 0.995
  learning_rate: {type: linear, start: 2e-3, end: 5e-5, over: 1, unit: run}
  rollout_length: 4
  widths: [128, 128]
  layer_norm: true
  normalize_obs: true
  warmup: 5_000
  target_period: 100
  n_step: 3
  double_q: true
  dueling: true
  td_loss: squared
  epsilon: {type: linear, start: 1, end: 0.03, over: 0.3, unit: run}
  noise_span: 64
