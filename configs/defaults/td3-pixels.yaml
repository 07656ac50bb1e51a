# What `purerl train td3 env=...` starts from when observations are images
steps: 500_000
num_envs: 8
agent:
  warmup: 5_000
  batch_size: 128
  updates_per_step: 0.25
  n_step: 3
  exploration_noise: 0.2
eval:
  final_episodes: 30
