"""What can be read from a config as plain data, without JAX."""

from collections.abc import Mapping
from typing import Any

from purerl.errors import Unsaved, printable

_AGENTS = "A2C A3C CrossQ DQN IQN PPO PQN Rainbow RecurrentPPO SAC TD3 TQC"


def flatten(data: Mapping[str, Any], parents: str = "") -> dict[str, Any]:
    """A config, as plain data, by dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{parents}{key}.") if nested else {f"{parents}{key}": value}
    return flat


def env_name(config: Mapping[str, Any]) -> str:
    """What a config, as plain data, calls its environment."""
    env = Unsaved.read(config.get("env"))
    return printable(env.name.rpartition("<locals>.")[2] if isinstance(env, Unsaved) else env)


def title(config: Mapping[str, Any]) -> str:
    """As in "DQN on CartPole-v1". The agent's class need not be at hand."""
    name, shown = str(config.get("algorithm")), {each.lower(): each for each in _AGENTS.split()}
    if name not in shown:
        from purerl.agents import Agent

        shown = {key: kind.__name__ for key, kind in Agent.kinds().items()}
    return f"{shown.get(name) or printable(name)} on {env_name(config)}"
