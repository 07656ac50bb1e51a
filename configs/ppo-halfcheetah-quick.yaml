# PPO on MuJoCo's HalfCheetah, to 5,000 in the least time
algorithm: ppo
env: HalfCheetah-v4
steps: 1_000_000
num_envs: 32
agent:
  gamma: 0.98
  learning_rate: {type: linear, start: 1.2e-3, end: 1e-4, over: 1, unit: run}
  lam: 0.85
  widths: [64, 64]
  activation: elu
  initial_std: 0.4
  normalize_obs: true
  normalize_rewards: true
  rollout_length: 32
  epochs: 6
  batch_size: 256
eval:
  every: 40_000
  episodes: 8
  final_episodes: 30
stop:
  eval_return: 5_200  # with a margin, since the evaluation that stops a run tends to be a lucky one
