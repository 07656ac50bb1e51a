# What `purerl train a3c env=...` starts from for discrete actions, when observations are not images
steps: 1_000_000
num_envs: 16
agent:
  learning_rate: {type: linear, start: 3e-4, end: 0, over: 1, unit: run}
  n_step: 16
  normalize_obs: true
  normalize_rewards: true
