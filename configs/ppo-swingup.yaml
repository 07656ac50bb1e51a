# PPO on PyBullet's pendulum swing-up (needs the bullet extra)
algorithm: ppo
env: InvertedPendulumSwingupBulletEnv-v0
processes: 2
steps: 600_000
num_envs: 32
agent:
  gamma: 0.99
  learning_rate: {type: linear, start: 2e-3, end: 0, over: 1, unit: run}
  normalize_obs: true
  normalize_rewards: true
  rollout_length: 128
  epochs: 8
  batch_size: 256
eval:
  every: 150_000
