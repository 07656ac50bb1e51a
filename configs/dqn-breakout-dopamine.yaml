# Nature's DQN on Breakout with sticky actions, with Dopamine's values (Castro et al., 2018)
# These are the first ten of Dopamine's 200 iterations, after which its five seeds average 21.5.
algorithm: dqn
env: ALE/Breakout-v5
steps: 2_500_000
# Dopamine has one environment. Periods count steps over all of them, so its ratios hold.
num_envs: 64
log_every: 25_000
agent:
  gamma: 0.99
  learning_rate: 2.5e-4
  optimizer: {type: rmsprop, decay: 0.95, eps: 1e-5, centered: true}
  max_grad_norm: null
  rollout_length: 1
  torso: nature
  widths: [512]
  activation: relu
  weight_init: glorot  # with PyTorch's smaller weights, this RMSProp starts far more slowly
  capacity: 1_000_000
  warmup: 20_000
  batch_size: 32
  updates_per_step: 0.25
  n_step: 1
  target_period: 8_000
  tau: 1
  prioritized: false
  epsilon: {type: piecewise, points: [[20_000, 1], [270_000, 0.01]]}
  eval_epsilon: 0.001
  double_q: false
  dueling: false
  td_loss: huber
eval:
  every: 0
  final_episodes: 30
  num_envs: 30
  checkpoint: latest
