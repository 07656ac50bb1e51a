# What `purerl train dqn env=...` starts from when observations are not images
steps: 200_000
num_envs: 8
agent:
  learning_rate: {type: linear, start: 1e-3, end: 5e-5, over: 1, unit: run}
  rollout_length: 8
  widths: [128, 128]
  n_step: 3
  double_q: true
  td_loss: squared
  epsilon: {type: linear, start: 1, end: 0.05, over: 0.2, unit: run}
