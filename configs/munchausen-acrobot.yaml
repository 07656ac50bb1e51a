# IQN with Munchausen targets on Acrobot
algorithm: iqn
env: Acrobot-v1
steps: 40_000
agent:
  munchausen: true
