# PPO on MuJoCo's HalfCheetah
algorithm: ppo
env: HalfCheetah-v4
steps: 2_000_000
num_envs: 64
agent:
  gamma: 0.98
  learning_rate: {type: linear, start: 6e-4, end: 0, over: 1, unit: run}
  lam: 0.92
  widths: [128, 128]
  activation: elu
  initial_std: 0.4
  normalize_obs: true
  normalize_rewards: true
  rollout_length: 64
  epochs: 5
  batch_size: 512
