# A2C on PyBullet's pendulum swing-up (needs the bullet extra)
algorithm: a2c
env: InvertedPendulumSwingupBulletEnv-v0
processes: 1
loop: fused
max_episode_steps: 650  # more swing-ups for the same steps; evaluation has the task's own limit
steps: 252_000
num_envs: 32
agent:
  gamma: 0.973
  learning_rate: {type: linear, start: 1.1e-3, end: 0, over: 1, unit: run}
  optimizer: {type: rmsprop, decay: 0.9975}
  max_grad_norm: 0.18
  widths: [64, 64, 64]
  activation: tanh
  initial_std: 1
  lam: 0.88
  value_weight: 1
  entropy_weight: 0.0025
  bound_weight: 0.02  # without it, some seeds never recover from a mean far out of bounds
  n_step: 4
  normalize_obs: false  # with it, the pole often settles for spinning
  normalize_rewards: true
eval:
  every: 42_000
  final_episodes: 30
  max_episode_steps: 1_000
stop:
  eval_return: 885
