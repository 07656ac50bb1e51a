# PQN on Breakout with the values of Gallici et al. (2025), until it passes Nature's score
algorithm: pqn
env: Breakout-v5
atari: nature
steps: 20_000_000
num_envs: 128
agent:
  torso: nature
  optimizer: radam
  learning_rate: 2.5e-4
  batch_size: 128
  epsilon: {type: linear, start: 1, end: 0.001, over: 5_000_000}
  eval_epsilon: 0.05  # as in Nature's evaluation
eval:
  every: 1_000_000
  episodes: 30
  num_envs: 30
  max_episode_steps: 4_500
stop:
  eval_return: 401
