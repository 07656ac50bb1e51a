# PPO on CartPole-v1, in seconds
algorithm: ppo
env: CartPole-v1
steps: 64_000
num_envs: 32
agent:
  gamma: 0.98
  learning_rate: {type: linear, start: 2e-3, end: 0, over: 1, unit: run}
  normalize_obs: false
  normalize_rewards: true
  entropy_weight: 0
  rollout_length: 32
  epochs: 8
  batch_size: 256
eval:
  every: 32_000
  episodes: 100
  num_envs: 100
