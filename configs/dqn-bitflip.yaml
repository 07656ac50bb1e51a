# Bit flipping with 20 bits: DQN with hindsight replay
algorithm: dqn
env: purerl/BitFlip-v0
steps: 200_000
num_envs: 16
agent:
  hindsight: true
  widths: [256]
  layer_norm: false
  normalize_obs: false
  dueling: false
  learning_rate: 1e-3
  gamma: 0.95
  capacity: 100_000
  warmup: 1_000
  rollout_length: 4
  batch_size: 128
  updates_per_step: 0.125
  n_step: 1
  target_period: 500
  epsilon: 0.2
  noise_span: 1
eval:
  episodes: 50
  best_by: eval_success_rate
