# A3C on PyBullet's pendulum swing-up, until it scores 700 (needs the bullet extra)
algorithm: a3c
env: InvertedPendulumSwingupBulletEnv-v0
processes: 2
steps: 1_000_000
num_envs: 16
agent:
  gamma: 0.99
  learning_rate: {type: linear, start: 3e-4, end: 0, over: 1, unit: run}
  n_step: 20
  workers: 16
  std: state
  entropy_weight: 1e-4
  normalize_obs: true
  normalize_rewards: true
eval:
  every: 100_000
  episodes: 20
  num_envs: 20
stop:
  eval_return: 700
