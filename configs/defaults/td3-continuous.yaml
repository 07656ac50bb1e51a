# What `purerl train td3 env=...` starts from when observations are not images
steps: 100_000
agent: {}
