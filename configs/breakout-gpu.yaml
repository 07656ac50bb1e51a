# Breakout on a GPU, for wall-clock time: PPO after rl_games, until it passes the Nature score
algorithm: ppo
env: Breakout-v5
atari: nature
atari_rewards: raw  # in training only: the upper bricks are worth up to 7, and lead to the tunnel
max_episode_steps: 4_500  # five minutes, in training too: a ball caught in a loop teaches nothing
steps: 15_000_000
num_envs: 128
log_every: 20_000
agent:
  torso: nature
  learning_rate: {type: linear, start: 8e-4, end: 0, over: 1, unit: run}
  gamma: 0.999
  normalize_rewards: true
  entropy_weight: 0.01
  rollout_length: 64
  epochs: 2
  batch_size: 1_024
  clip_range: 0.2
  eval_policy: sampled
eval:
  every: 1_500_000
  episodes: 30
  num_envs: 30
stop:
  eval_return: 410  # a margin, since the result is a fresh evaluation
