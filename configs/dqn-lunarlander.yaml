# DQN with double Q, priorities and 5-step returns on LunarLander
algorithm: dqn
env: LunarLander-v3
steps: 600_000
num_envs: 16
agent:
  gamma: 0.99
  learning_rate: {type: linear, start: 1e-3, end: 5e-5, over: 1, unit: run}
  max_grad_norm: 10
  rollout_length: 8
  widths: [128, 128]
  layer_norm: false
  normalize_obs: false
  capacity: 200_000
  warmup: 5_000
  batch_size: 128
  updates_per_step: 0.125
  n_step: 5
  target_period: 500
  double_q: true
  td_loss: squared
  dueling: true
  epsilon: {type: linear, start: 1, end: 0.02, over: 0.2, unit: run}
  noise_span: 1
  prioritized: true
  alpha: 0.5
  beta: {type: linear, start: 0.4, end: 1, over: 1, unit: run}
eval:
  episodes: 20
