# Rainbow on Breakout with the values of Hessel et al. (2018), and Nature's evaluation games
algorithm: rainbow
env: Breakout-v5
atari: nature
steps: 10_000_000
num_envs: 128
agent:
  min_return: -10
  max_return: 10
eval:
  every: 500_000
  episodes: 30
  num_envs: 30
  max_episode_steps: 4_500
