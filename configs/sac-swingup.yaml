# SAC on PyBullet's pendulum swing-up (needs the bullet extra)
algorithm: sac
env: InvertedPendulumSwingupBulletEnv-v0
loop: fused
max_episode_steps: 300  # more swing-ups for the same steps; evaluation has the task's own limit
steps: 250_000
num_envs: 16
agent:
  gamma: 0.98
  learning_rate: {type: linear, start: 4e-3, end: 0, over: 1, unit: run}
  widths: [64, 64]
  layer_norm: true
  normalize_obs: false
  warmup: 1_000
  warmup_span: 1
  tau: 0.005
  updates_per_step: 0.25
  n_step: 3
  target_entropy: 0  # with less, it often settles for one swing too many
eval:
  every: 10_000
  final_episodes: 30
  max_episode_steps: 1_000
stop:
  eval_return: 886
