# FetchReach with its sparse reward: SAC with hindsight replay
algorithm: sac
env: FetchReach-v4
steps: 10_000
num_envs: 4
agent:
  hindsight: true
  normalize_obs: true  # the whole workspace is a few tenths of a metre wide
  widths: [64, 64]
  learning_rate: 1e-3
  initial_temperature: 0.05
  gamma: 0.95
  capacity: 10_000
  warmup: 1_000
  warmup_span: 1
  updates_per_step: 0.5
  tau: 0.005
eval:
  episodes: 20
  best_by: eval_success_rate
