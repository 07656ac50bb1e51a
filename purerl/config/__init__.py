"""Turns what a user types into a checked `Config`. The names below do not import JAX."""

from purerl.config.yaml_io import list_presets, parse_overrides, read_preset

__all__ = ["list_presets", "parse_overrides", "read_preset"]
