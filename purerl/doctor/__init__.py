"""Checks of users' scripts, functions, environments, agents and logs. See `purerl.check`."""
