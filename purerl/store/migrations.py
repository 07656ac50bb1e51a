"""Stored configs of earlier releases, in today's terms."""

from typing import Any

from purerl.envs.registry import atari_game


def migrate(config: dict[str, Any]) -> dict[str, Any]:
    """Give a key that a stored config lacks the value that the run had, if that is no default."""
    if "atari_resize" not in config and atari_game(config.get("env")):
        by_area = (config.get("env_options") or {}).get("use_inter_area_resize")
        return config | {"atari_resize": "area" if by_area else "bilinear"}
    return config
