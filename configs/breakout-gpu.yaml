# Breakout on a GPU, for wall-clock time: atari-gpu's agent, until it passes the Nature score
algorithm: qrdqn
env: Breakout-v5
atari: nature
max_episode_steps: 4_500  # five minutes, in training too: a ball caught in a loop teaches nothing
steps: 3_200_000
num_envs: 128
log_every: 20_000
agent:
  widths: [512]
  learning_rate: {type: linear, start: 5e-4, end: 0, over: 1, unit: run}
  batch_size: 256
  updates_per_step: 0.03125
eval:
  every: 800_000
  episodes: 30
  num_envs: 30
stop:
  eval_return: 410  # a margin, since the result is a fresh evaluation
