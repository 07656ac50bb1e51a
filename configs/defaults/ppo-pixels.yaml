# What `purerl train ppo env=...` starts from when observations are images
steps: 10_000_000
num_envs: 64
log_every: 10_000
agent:
  learning_rate: {type: linear, start: 5e-4, end: 0, over: 1, unit: run}
  entropy_weight: 0.01
  rollout_length: 32
  epochs: 4
  batch_size: 512
  clip_range: 0.1
  eval_policy: sampled  # a greedy policy can fail to serve, and wait out the time limit
eval:
  final_episodes: 30
