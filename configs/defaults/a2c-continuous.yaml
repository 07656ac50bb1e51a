# What `purerl train a2c env=...` starts from for continuous actions, when observations are not images
steps: 1_000_000
num_envs: 16
agent:
  learning_rate: {type: linear, start: 1e-3, end: 0, over: 1, unit: run}
  max_grad_norm: 2
  activation: elu
  initial_std: 0.5
  n_step: 8
  lam: 0.9
  value_weight: 2
  normalize_obs: true
  normalize_rewards: true
