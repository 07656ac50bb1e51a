# What `purerl train pqn env=...` starts from when observations are not images
steps: 400_000
num_envs: 32
agent:
  learning_rate: {type: linear, start: 2e-3, end: 0, over: 1, unit: run}
  epsilon: {type: linear, start: 1, end: 0.05, over: 0.2, unit: run}
  lam: 0.9
  rollout_length: 32
  epochs: 4
  batch_size: 128
