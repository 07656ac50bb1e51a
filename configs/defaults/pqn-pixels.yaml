# What `purerl train pqn env=...` starts from for images: the values of Gallici et al. (2025)
steps: 50_000_000
num_envs: 128
log_every: 10_000
agent:
  weight_init: he
  epsilon: {type: linear, start: 1, end: 0.001, over: 5_000_000}  # whatever the run's length
  eval_epsilon: 0.001
eval:
  final_episodes: 30
