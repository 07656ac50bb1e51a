# What `purerl train ppo env=...` starts from for discrete actions, when observations are not images
steps: 500_000
num_envs: 32
agent:
  learning_rate: {type: linear, start: 1e-3, end: 0, over: 1, unit: run}
  normalize_obs: true
  normalize_rewards: true
  rollout_length: 64
  epochs: 8
  batch_size: 256
  entropy_weight: 0.01
