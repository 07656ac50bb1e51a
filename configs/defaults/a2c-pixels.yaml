# What `purerl train a2c env=...` starts from when observations are images
steps: 10_000_000
num_envs: 16
log_every: 10_000
agent:
  learning_rate: {type: linear, start: 7e-4, end: 0, over: 1, unit: run}
  entropy_weight: 0.01
  value_weight: 0.25
  eval_policy: sampled
eval:
  final_episodes: 30
