# DQN on Pong for wall-clock time: double Q, 3-step returns and Adam
algorithm: dqn
env: Pong-v5
atari: nature
steps: 3_000_000
num_envs: 128
log_every: 10_000
agent:
  torso: nature
  learning_rate: 1e-4
  optimizer: {type: adam, eps: 1.5e-4}
  rollout_length: 1
  capacity: 300_000
  warmup: 20_000
  batch_size: 32
  updates_per_step: 0.25
  n_step: 3
  target_period: 4_000
  epsilon: {type: linear, start: 1, end: 0.01, over: 200_000}
  eval_epsilon: 0.001
  double_q: true
eval:
  every: 250_000
  episodes: 16
  final_episodes: 32
  num_envs: 16
stop:
  eval_return: 19
