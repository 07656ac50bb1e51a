# Recurrent PPO on a task that needs a memory; with algorithm=ppo it stays at chance
algorithm: recurrentppo
env: purerl/Recall-v0
steps: 60_000
num_envs: 32
agent:
  learning_rate: 2e-3
  widths: [32]
  rollout_length: 32
  epochs: 4
  batch_size: 256
eval:
  final_episodes: 1_000
  num_envs: 100
