# Nature's DQN on Breakout, with the paper's values and evaluation (Mnih et al., 2015)
# One step is four frames. The paper's score is 401.2.
algorithm: dqn
env: Breakout-v5
atari: nature
steps: 50_000_000
# The paper has one environment. Periods count steps over all of them, so its ratios hold.
num_envs: 128
log_every: 10_000
agent:
  gamma: 0.99
  learning_rate: 2.5e-4
  # The paper adds 0.01 for a loss summed over the batch; for its mean that is 0.01 / 32².
  optimizer: {type: rmsprop, decay: 0.95, eps: 9.765625e-6, centered: true}
  max_grad_norm: null
  rollout_length: 1
  torso: nature
  widths: [512]
  activation: relu
  capacity: 1_000_000
  warmup: 50_000
  batch_size: 32
  updates_per_step: 0.25
  n_step: 1
  target_period: 10_000
  tau: 1
  prioritized: false
  epsilon: {type: linear, start: 1, end: 0.1, over: 1_000_000}
  eval_epsilon: 0.05
  double_q: false
  dueling: false
  td_loss: huber
eval:
  every: 250_000
  episodes: 30
  final_episodes: 30
  num_envs: 30
  max_episode_steps: 4_500  # five minutes
  checkpoint: best
