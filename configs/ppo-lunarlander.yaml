# PPO on LunarLander
algorithm: ppo
env: LunarLander-v3
steps: 1_600_000
num_envs: 64
agent:
  gamma: 0.999
  learning_rate: {type: linear, start: 2e-3, end: 0, over: 1, unit: run}
  lam: 0.98
  normalize_obs: true
  normalize_rewards: true
  entropy_weight: 0.01
  rollout_length: 128
  epochs: 4
  batch_size: 512
eval:
  episodes: 20
  num_envs: 20
