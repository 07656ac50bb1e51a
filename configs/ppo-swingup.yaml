# PPO on PyBullet's pendulum swing-up (needs the bullet extra)
algorithm: ppo
env: InvertedPendulumSwingupBulletEnv-v0
processes: 1
loop: fused
max_episode_steps: 650  # more swing-ups for the same steps; evaluation has the task's own limit
steps: 400_000
num_envs: 32
agent:
  gamma: 0.98
  learning_rate: {type: linear, start: 3.5e-3, end: 0, over: 1, unit: run}
  initial_std: 1
  lam: 0.9
  value_weight: 2
  entropy_weight: 0.003
  bound_weight: 0.02
  normalize_obs: false  # with it, the pole often settles for spinning
  normalize_rewards: true
  normalize_advantages: false  # most rollouts only balance, and their advantages are noise
  rollout_length: 8
  epochs: 3
  batch_size: 256
eval:
  every: 50_000
  final_episodes: 30
  max_episode_steps: 1_000
stop:
  eval_return: 886
