# What `purerl train iqn env=...` starts from for images: the values of Dabney et al. (2018)
steps: 50_000_000
num_envs: 64
log_every: 10_000
agent:
  capacity: 1_000_000
  warmup: 50_000
  batch_size: 32
  target_period: 10_000
  quantiles: 64
  epsilon: {type: linear, start: 1, end: 0.01, over: 1_000_000}
  eval_epsilon: 0.001
eval:
  final_episodes: 30
