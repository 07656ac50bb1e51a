# What `purerl train dqn env=...` starts from when observations are images
steps: 10_000_000
num_envs: 64
log_every: 10_000
agent:
  learning_rate: 1e-4
  optimizer: {type: adam, eps: 1.5e-4}
  capacity: 300_000
  warmup: 20_000
  batch_size: 32
  n_step: 3
  target_period: 4_000
  double_q: true
  epsilon: {type: linear, start: 1, end: 0.01, over: 250_000}
  eval_epsilon: 0.001
eval:
  final_episodes: 30
