# Beyond the Rainbow for two cores: every part of it, on MinAtar's Breakout (the gymnax extra)
algorithm: iqn
env: gymnax/Breakout-MinAtar
steps: 64_000
num_envs: 16
log_every: 1_000
agent:
  torso: btr
  widths: [128]
  gamma: 0.99
  learning_rate: {type: linear, start: 1e-3, end: 1e-4, over: 1, unit: run}
  optimizer: {type: adam, eps: 1.95e-5}
  max_grad_norm: 10
  capacity: 64_000
  warmup: 4_000
  batch_size: 32
  updates_per_step: 0.0625
  target_period: 800
  n_step: 3
  prioritized: true
  alpha: 0.2
  quantiles: 8
  acting_quantiles: 8
  munchausen: true
  noisy: true
  dueling: true
  epsilon: {type: linear, start: 1, end: 0.01, over: 0.3, unit: run}
  eval_epsilon: 0
eval:
  every: 0
  final_episodes: 100
