# What `purerl train rainbow env=...` starts from for images: the values of Hessel et al. (2018)
steps: 50_000_000
num_envs: 64
log_every: 10_000
agent:
  max_grad_norm: 10
  capacity: 1_000_000
  warmup: 20_000
  batch_size: 32
  target_period: 8_000
  beta: {type: linear, start: 0.4, end: 1, over: 1, unit: run}
  initial_noise: 0.1  # this and the next as in DeepMind's dqn_zoo
  eval_noise: true
  eval_epsilon: 0.001
eval:
  final_episodes: 30
