# Pong on a GPU, for wall-clock time: pong-cpu's agent on more environments, until it passes +18
algorithm: rainbow
env: Pong-v5
atari: nature
steps: 600_000
num_envs: 64
log_every: 10_000
agent:
  torso: compact
  widths: [128]
  optimizer: {type: muon, eps: 1e-5}
  learning_rate: {type: linear, start: 1.5e-3, end: 0, over: 1, unit: run}
  gamma: 0.98
  capacity: 100_000
  warmup: 5_000
  rollout_length: 1
  batch_size: 128
  updates_per_step: 0.03125
  n_step: 8
  target_period: 500
  double_q: false
  noisy: false
  initial_noise: 0.5  # this and the next are the class's own, as they have no effect
  eval_noise: false
  atoms: 21
  min_return: -2
  max_return: 2
  beta: 0.5
  epsilon: {type: piecewise, points: [[0, 1], [30_000, 0.03], [200_000, 0.003]]}
  eval_epsilon: 0.001
eval:
  every: 150_000
  episodes: 15
  final_episodes: 30
  num_envs: 15
  max_episode_steps: 4_500
stop:
  eval_return: 19
