# Breakout on a GPU, for wall-clock time: dqn-breakout-cpu's agent, until it passes Nature's score
algorithm: rainbow
env: Breakout-v5
atari: nature
max_episode_steps: 4_500  # five minutes, in training too: a ball caught in a loop teaches nothing
steps: 10_000_000
num_envs: 128
log_every: 20_000
agent:
  torso: compact
  optimizer: {type: muon, eps: 1e-5}
  learning_rate: {type: linear, start: 1e-3, end: 0, over: 1, unit: run}
  gamma: 0.995
  capacity: 1_000_000
  warmup: 20_000
  # Each step is learnt from four times, in batches of 256, as in Clark et al. (2025).
  rollout_length: 1
  batch_size: 256
  updates_per_step: 0.015625
  n_step: 6
  target_period: 2_000
  double_q: false
  noisy: false
  min_return: -5
  max_return: 20
  beta: 0.5
  epsilon: {type: piecewise, points: [[0, 1], [40_000, 0.02], [1_000_000, 0.005]]}
  eval_epsilon: 0.005
eval:
  every: 1_000_000
  episodes: 30
  num_envs: 30
stop:
  eval_return: 410  # a margin, since the result is a fresh evaluation
