# What `purerl train crossq env=...` starts from when observations are images
steps: 500_000
num_envs: 8
agent:
  critic_widths: [512, 512]
  warmup: 5_000
  batch_size: 128
  updates_per_step: 0.25
  n_step: 3
  initial_temperature: 0.1
eval:
  final_episodes: 30
