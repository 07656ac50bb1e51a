# DQN with uniform replay on CartPole-v0, in seconds
algorithm: dqn
env: CartPole-v0
steps: 50_000
num_envs: 8
agent:
  gamma: 0.99
  learning_rate: {type: linear, start: 2e-3, end: 1e-4, over: 1, unit: run}
  rollout_length: 8
  widths: [64, 64]
  layer_norm: false
  normalize_obs: false
  dueling: false
  capacity: 50_000
  warmup: 1_000
  batch_size: 64
  updates_per_step: 0.25
  n_step: 3
  target_period: 250
  double_q: true
  td_loss: squared  # Huber clips the rare large errors at a fall, and the values then run away
  epsilon: {type: linear, start: 1, end: 0.05, over: 0.2, unit: run}
  noise_span: 1
eval:
  episodes: 20
