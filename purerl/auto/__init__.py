"""Settings that come from measurements: `auto`, `minutes` and `agent.gamma=auto`."""
