# Rainbow on LunarLander
algorithm: rainbow
env: LunarLander-v3
steps: 450_000
num_envs: 16
agent:
  gamma: 0.997
  normalize_obs: false
  epsilon: 0
  noise_span: 1
  capacity: 200_000
  warmup: 5_000
  updates_per_step: 0.046875  # three a round
  batch_size: 128
  target_period: 500
  min_return: -150
  max_return: 300
eval:
  episodes: 20
  num_envs: 20
stop:
  eval_return: 250
