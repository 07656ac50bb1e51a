"""Atari games on envpool."""

from collections.abc import Mapping
from typing import Any

from purerl.envs import ale
from purerl.envs.games import Game
from purerl.envs.pool import EnvPool, Pool
from purerl.types import Spec, TimeStep

_AS_PUBLISHED = {"use_fire_reset": False, "use_inter_area_resize": False}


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
    fps = ale.FPS

    def __init__(
        self, game: Game, num_envs: int, options: Mapping[str, Any], render: bool = False
    ) -> None:
        super().__init__(game.task, num_envs, _AS_PUBLISHED | game.settings(options), render)
        self._rom, self.protocol = game.rom, game.protocol
        self.simulator = f"envpool, {game.protocol} protocol"

    def action_names(self) -> tuple[str, ...]:
        return ale.action_names(self._rom, self._options.get("full_action_space", False))

    def _frames(self, config: Any) -> int:
        return config.stack_num if config.gray_scale else 1

    def _wrap(self, pool: Any) -> Pool:
        return AtariPool(pool, self.spec, life_signal=self.protocol == "nature")
