# What `purerl train sac env=...` starts from when observations are not images
steps: 50_000
num_envs: 8
agent:
  learning_rate: {type: linear, start: 2e-3, end: 3e-4, over: 1, unit: run}
  rollout_length: 2
  widths: [64, 64]
  batch_size: 128
  updates_per_step: 0.5
  initial_temperature: 0.2
