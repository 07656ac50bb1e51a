"""Configs as plain data: nested or by dotted keys, and laid over one another."""

from collections.abc import Mapping
from typing import Any

from purerl.config import yaml_io
from purerl.envs import Env
from purerl.settings import SettingError, Settings

_SECTIONS = ("agent", "eval", "stop", "checkpoint", "env_options")


def nest(data: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as nested mappings, and a batch of environments as the keys that make it."""
    layers = []
    if isinstance(env := data.get("env"), Env):
        if env.recipe is None:
            raise SettingError("env", "should come from purerl.envs.make, which can make more.")
        keys = {"env_options" if key == "options" else key: v for key, v in env.recipe.items()}
        data = keys | {key: value for key, value in data.items() if key != "env"}
    for key, value in data.items():
        *parents, name = str(key).split(".")
        if len(parents) >= yaml_io.MOST_DEPTH:
            raise SettingError(f"{parents[0]}.…", f"is nested more than {yaml_io.MOST_DEPTH} deep.")
        layer = {name: value}
        for parent in reversed(parents):
            layer = {parent: layer}
        layers.append(layer)
    return merge(*layers, by_type=False)


def merge(*layers: Mapping[str, Any], by_type: bool = True) -> dict[str, Any]:
    """Nested mappings merged key by key.

    With `by_type`, a schedule or optimiser that names its `type` replaces the earlier one whole.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            earlier = merged.get(key)
            if value is None and key in _SECTIONS:  # a heading with nothing under it
                value = {}
            if isinstance(value, Mapping) and not (
                by_type and "type" in value and key not in _SECTIONS
            ):
                if isinstance(earlier, str):
                    earlier = {"type": earlier}
                if isinstance(earlier, Settings):
                    tag = {"type": earlier.config_name()} if earlier.tagged else {}
                    earlier = tag | earlier._as_layer()
                if isinstance(earlier, Mapping):
                    value = merge(earlier, value, by_type=by_type)
            merged[key] = value
    return merged


def sets(data: Any, key: str) -> bool:
    """Whether nested `data` gives a dotted key its value."""
    for name in key.split("."):
        if not isinstance(data, Mapping):
            break
        if name not in data:
            return False
        data = data[name]
    return True
