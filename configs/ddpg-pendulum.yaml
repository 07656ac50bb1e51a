# DDPG on Pendulum: TD3 without its three additions
algorithm: td3
env: Pendulum-v1
steps: 20_000
agent:
  num_critics: 1
  policy_delay: 1
  target_period: 1
  target_noise: 0
  tau: 0.01
