# What `purerl train ppo env=...` starts from for continuous actions, when observations are not images
steps: 500_000
num_envs: 16
agent:
  learning_rate: {type: linear, start: 1e-3, end: 0, over: 1, unit: run}
  initial_std: 0.6  # with 1, HalfCheetah often settles for running on its back
  normalize_obs: true
  normalize_rewards: true
  rollout_length: 64
  epochs: 8
  batch_size: 256
