# PQN on Pong, for wall-clock time
algorithm: pqn
env: Pong-v5
atari: nature
steps: 5_000_000
eval:
  every: 250_000
  episodes: 16
  final_episodes: 32
  num_envs: 16
stop:
  eval_return: 19
