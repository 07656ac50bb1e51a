"""Checks of functions, environments, agents and runs. `purerl.check` is their public face."""
