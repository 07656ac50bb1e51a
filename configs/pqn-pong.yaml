# PQN on Pong, for wall-clock time
algorithm: pqn
env: Pong-v5
atari: nature
steps: 10_000_000  # ε falls for the first half
num_envs: 128
agent:
  torso: nature
  optimizer: radam
  learning_rate: 2.5e-4
  batch_size: 128
  epsilon: {type: linear, start: 1, end: 0.001, over: 5_000_000}
eval:
  every: 250_000
  episodes: 16
  final_episodes: 32
  num_envs: 16
stop:
  eval_return: 19
