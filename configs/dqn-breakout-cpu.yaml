# Breakout from a replay on a CPU: Rainbow with the compact torso and Muon, and no noisy layers
algorithm: rainbow
env: Breakout-v5
atari: nature
max_episode_steps: 4_500  # five minutes, in training too: a ball caught in a loop teaches nothing
steps: 4_200_000
num_envs: 64
log_every: 20_000
agent:
  torso: compact
  optimizer: {type: muon, eps: 1e-5}
  learning_rate: {type: linear, start: 7e-4, end: 0, over: 5_600_000}
  gamma: 0.995
  capacity: 300_000
  warmup: 10_000
  # Each step is learnt from twice. Nature's DQN has eight times, in batches of 32.
  rollout_length: 2
  batch_size: 256
  updates_per_step: 0.0078125
  # With priorities, six steps and a rate of 1e-3, the return stalls near 45.
  n_step: 2
  prioritized: false
  target_period: 2_000
  double_q: false
  noisy: false
  initial_noise: 0.5  # this and the next two are the class's own, as they have no effect
  eval_noise: false
  beta: 0.4
  min_return: -5
  max_return: 20
  epsilon: {type: piecewise, points: [[0, 1], [40_000, 0.02], [1_000_000, 0.005]]}
  eval_epsilon: 0.005
eval:
  every: 0
  final_episodes: 30
  num_envs: 6
  checkpoint: latest
