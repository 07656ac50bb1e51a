# Rainbow on Breakout with the values of Hessel et al. (2018), and Nature's evaluation games
algorithm: rainbow
env: Breakout-v5
atari: nature
steps: 10_000_000
num_envs: 128
agent:
  torso: nature
  optimizer: {type: adam, eps: 1.5e-4}
  learning_rate: 6.25e-5
  capacity: 1_000_000
  warmup: 20_000
  batch_size: 32
  updates_per_step: 0.25
  n_step: 3
  target_period: 8_000
  epsilon: 0
  min_return: -10
  max_return: 10
eval:
  every: 500_000
  episodes: 30
  num_envs: 30
  max_episode_steps: 4_500
