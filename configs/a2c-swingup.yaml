# A2C on PyBullet's pendulum swing-up (needs the bullet extra)
algorithm: a2c
env: InvertedPendulumSwingupBulletEnv-v0
processes: 2
max_episode_steps: 600  # more swing-ups for the same steps; evaluation has the task's own limit
steps: 400_000
num_envs: 32
agent:
  gamma: 0.98
  learning_rate: {type: linear, start: 1.3e-3, end: 0, over: 1, unit: run}
  lam: 0.9
  value_weight: 1
  n_step: 4
  normalize_obs: false  # with it, the pole often settles for spinning
  normalize_rewards: true
eval:
  every: 67_000
  final_episodes: 30
  max_episode_steps: 1_000
stop:
  eval_return: 887
