# Any Atari game on a GPU, with sticky actions: atari-cpu with a wider layer and more updates
algorithm: qrdqn
env: ALE/Breakout-v5
atari: machado
steps: 2_500_000
num_envs: 128
log_every: 20_000
agent:
  widths: [512]
  learning_rate: {type: linear, start: 5e-4, end: 0, over: 1, unit: run}
  batch_size: 256
  updates_per_step: 0.03125
eval:
  every: 0
  final_episodes: 30
  num_envs: 30
  checkpoint: latest
