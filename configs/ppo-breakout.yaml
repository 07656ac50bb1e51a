# PPO on Breakout with the values of Schulman et al. (2017), and Nature's evaluation games
algorithm: ppo
env: Breakout-v5
atari: nature
steps: 10_000_000
num_envs: 8
agent:
  torso: nature
  learning_rate: {type: linear, start: 2.5e-4, end: 0, over: 1, unit: run}
  entropy_weight: 0.01
  rollout_length: 128
  epochs: 3
  batch_size: 256
  clip_range: {type: linear, start: 0.1, end: 0, over: 1, unit: run}
eval:
  every: 500_000
  episodes: 30
  num_envs: 30
  max_episode_steps: 4_500
