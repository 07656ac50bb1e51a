# A2C on PyBullet's pendulum swing-up (needs the bullet extra)
algorithm: a2c
env: InvertedPendulumSwingupBulletEnv-v0
processes: 2
steps: 400_000
num_envs: 32
agent:
  gamma: 0.985
  learning_rate: {type: linear, start: 2e-3, end: 0, over: 1, unit: run}
  lam: 0.8
  value_weight: 2
  n_step: 8
  normalize_obs: false  # with it, the pole often settles for spinning
  normalize_rewards: true
eval:
  every: 50_000
  final_episodes: 30
stop:
  eval_return: 886
