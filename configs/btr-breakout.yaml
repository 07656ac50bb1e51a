# Beyond the Rainbow (Clark et al., 2025) on Breakout, with the paper's values, for a GPU
algorithm: iqn
env: Breakout-v5
atari: machado
steps: 50_000_000
num_envs: 64
agent:
  torso: btr
  gamma: 0.997
  learning_rate: 1e-4
  optimizer: {type: adam, eps: 1.95e-5}
  max_grad_norm: 10
  capacity: 1_048_576
  warmup: 200_000
  batch_size: 256
  updates_per_step: 0.015625
  target_period: 32_000
  n_step: 3
  prioritized: true
  alpha: 0.2
  quantiles: 8
  acting_quantiles: 8
  munchausen: true
  noisy: true
  dueling: true
  epsilon: {type: piecewise, points: [[0, 1], [2_000_000, 0.01], [25_000_000, 0.01], [25_000_001, 0]]}
  eval_epsilon: 0.01
eval:
  every: 1_000_000
  episodes: 30
  num_envs: 30
