# What `purerl train pqn env=...` starts from for images: the values of Gallici et al. (2025)
steps: 50_000_000
num_envs: 128
log_every: 10_000
agent:
  epsilon: {type: linear, start: 1, end: 0.001, over: 0.1, unit: run}
  eval_epsilon: 0.001
eval:
  final_episodes: 30
