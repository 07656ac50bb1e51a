# PQN on Pong, for wall-clock time
algorithm: pqn
env: Pong-v5
atari: nature
steps: 10_000_000  # ε falls for the first half
eval:
  every: 250_000
  episodes: 16
  final_episodes: 32
  num_envs: 16
stop:
  eval_return: 19
