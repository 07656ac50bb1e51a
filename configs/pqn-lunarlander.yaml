# PQN on LunarLander
algorithm: pqn
env: LunarLander-v3
steps: 1_200_000
num_envs: 64
agent:
  gamma: 0.995
  batch_size: 256
eval:
  episodes: 20
  num_envs: 20
stop:
  eval_return: 250
