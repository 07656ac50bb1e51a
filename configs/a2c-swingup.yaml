# A2C on PyBullet's pendulum swing-up (needs the bullet extra)
algorithm: a2c
env: InvertedPendulumSwingupBulletEnv-v0
processes: 2
steps: 800_000
num_envs: 32
agent:
  gamma: 0.99
  learning_rate: {type: linear, start: 2e-3, end: 0, over: 1, unit: run}
  lam: 0.95
  n_step: 16
  normalize_obs: true
  normalize_rewards: true
eval:
  every: 200_000
