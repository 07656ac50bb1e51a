# SAC on PyBullet's pendulum swing-up (needs the bullet extra)
algorithm: sac
env: InvertedPendulumSwingupBulletEnv-v0
loop: fused
max_episode_steps: 500  # more swing-ups for the same steps; evaluation has the task's own limit
steps: 100_000
num_envs: 16
agent:
  learning_rate: {type: linear, start: 2e-3, end: 0, over: 1, unit: run}
  updates_per_step: 0.375
  n_step: 5
eval:
  every: 10_000
  final_episodes: 30
  max_episode_steps: 1_000
stop:
  eval_return: 887
