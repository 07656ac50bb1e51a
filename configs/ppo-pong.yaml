# PPO on Pong with many environments, for wall-clock time
algorithm: ppo
env: Pong-v5
atari: nature
steps: 5_000_000
num_envs: 64
agent:
  torso: nature
  learning_rate: {type: linear, start: 5e-4, end: 0, over: 1, unit: run}
  rollout_length: 32
  epochs: 4
  batch_size: 512
  clip_range: 0.1
eval:
  every: 250_000
  episodes: 16
  final_episodes: 32
  num_envs: 16
stop:
  eval_return: 19
