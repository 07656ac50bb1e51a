# What `purerl train a3c env=...` starts from for discrete actions, when observations are not images
steps: 1_000_000
num_envs: 8
agent:
  gamma: 0.995
  learning_rate: {type: linear, start: 1e-3, end: 0, over: 1, unit: run}
  max_grad_norm: 2
  n_step: 8
  lam: 0.9
  value_weight: 2
  entropy_weight: 0.01
  normalize_obs: true
  normalize_rewards: true
