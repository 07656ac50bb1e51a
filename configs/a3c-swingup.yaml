# A3C on PyBullet's pendulum swing-up, until 20 episodes average 650 (needs the bullet extra)
algorithm: a3c
env: InvertedPendulumSwingupBulletEnv-v0
processes: 1
loop: fused
steps: 400_000
num_envs: 32
agent:
  gamma: 0.985
  learning_rate: {type: linear, start: 6e-4, end: 0, over: 1, unit: run}
  lam: 0.8  # the paper has 1, which learns this task less reliably
  value_weight: 2
  entropy_weight: 1e-3
  n_step: 8
  workers: 16
  std: state
  normalize_obs: false  # with it, the pole often settles for spinning
  normalize_rewards: true
eval:
  every: 50_000
  episodes: 20
  final_episodes: 40
  num_envs: 20
stop:
  eval_return: 650
