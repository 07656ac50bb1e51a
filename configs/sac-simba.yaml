# SAC with a torso in the manner of SimbaV2, on Pendulum
algorithm: sac
env: Pendulum-v1
steps: 16_000
agent:
  torso: simba
  widths: [32]
  critic_widths: [64]
  updates_per_step: 0.5
