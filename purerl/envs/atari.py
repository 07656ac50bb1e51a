"""Atari games under the two published protocols.

Both give stacks of four 84×84 luminance frames, repeat each action four times, clip rewards to
±1 for learning only, and end an episode only when the game is over or 30 minutes have passed.
"""

import re
from collections.abc import Mapping
from typing import Any

import envpool

from purerl.envs import ale
from purerl.envs.pool import EnvPool, Pool, family
from purerl.errors import InputError
from purerl.types import Spec, TimeStep

_COMMON = {"use_fire_reset": False, "use_inter_area_resize": False}
PROTOCOLS: dict[str, dict[str, Any]] = {
    # Mnih et al. (2015): up to 30 no-ops, and discount 0 on a lost life, with no reset.
    "nature": _COMMON | {"noop_max": 30, "repeat_action_probability": 0.0},
    # Machado et al. (2018): sticky actions, and no life signal. noop_max 1 means no no-ops.
    "machado": _COMMON | {"noop_max": 1, "repeat_action_probability": 0.25},
}
_SPELLING = re.compile(r"(ALE/)?(\w+?)(?:NoFrameskip|Deterministic)?-v([045])")


def find_game(name: str) -> tuple[str, str] | None:
    """The envpool id and the protocol that an Atari id means, or None for any other id."""
    game = split_id(name)
    return game if game and family(game[0]) == "atari" else None


def split_id(name: str) -> tuple[str, str] | None:
    """As `find_game`, by the spelling alone."""
    match = _SPELLING.fullmatch(name)
    if not match:
        return None
    namespace, game, version = match.groups()
    task = f"{game}-v5"
    sticky = version == "0" or (namespace and version == "5")
    return task, "machado" if sticky else "nature"


def _settings(protocol: str, options: Mapping[str, Any]) -> dict[str, Any]:
    settings = PROTOCOLS[protocol] | dict(options)
    if isinstance(settings["noop_max"], int) and settings["noop_max"] < 1:
        raise InputError("noop_max below 1 crashes envpool. Use 1 for no no-ops.")
    return settings


def on_ale(task: str, protocol: str, num_envs: int, options: Mapping[str, Any]) -> ale.Ale:
    """The game that `Atari` would give for these arguments, on ale-py."""
    defaults = envpool.make_spec(task).config._asdict() | _settings(protocol, options)
    return ale.Ale(task, defaults["task"], protocol, defaults, num_envs, options)


class AtariPool(Pool):
    def __init__(self, pool: Any, spec: Spec, life_signal: bool) -> None:
        super().__init__(pool, spec)
        self._life_signal, self._lives = life_signal, 0

    def convert(
        self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> TimeStep:
        timestep = super().convert(obs, reward, terminated, truncated, info)
        lost = (info["lives"] < self._lives) & (info["elapsed_step"] > 0) & self._life_signal
        self._lives = info["lives"].copy()
        return timestep._replace(
            reward=timestep.reward.clip(-1, 1),
            discount=timestep.discount * ~lost,
            info={"raw_reward": info["reward"]},
        )


class Atari(EnvPool):
    """A game on envpool under one of `PROTOCOLS`; `options` override the protocol's."""

    fps = ale.FPS

    def __init__(
        self,
        task: str,
        protocol: str,
        num_envs: int,
        options: Mapping[str, Any],
        render: bool = False,
    ) -> None:
        super().__init__(task, num_envs, _settings(protocol, options), render)
        self.protocol, self.simulator = protocol, f"envpool, {protocol} protocol"

    def action_names(self) -> tuple[str, ...]:
        rom = envpool.make_spec(self.name).config.task
        return ale.action_names(rom, self._options.get("full_action_space", False))

    def _frames(self, config: Any) -> int:
        return config.stack_num if config.gray_scale else 1

    def _wrap(self, pool: Any) -> Pool:
        return AtariPool(pool, self.spec, life_signal=self.protocol == "nature")
