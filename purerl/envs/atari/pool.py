"""Atari games on envpool."""

from collections.abc import Mapping
from typing import Any

from purerl.envs.atari import ale
from purerl.envs.atari.games import Game
from purerl.envs.envpool.env import EnvPool, Pool
from purerl.envs.info import NOTHING, Entry, InfoRequest
from purerl.errors import InputError
from purerl.types import Spec, TimeStep


class AtariPool(Pool):
    """A pool of Atari games that adds the protocol's reward clipping and life-loss discount."""

    def __init__(self, pool: Any, spec: Spec, entries: Mapping[str, Entry], game: Game) -> None:
        super().__init__(pool, spec, entries)
        self._game, self._lives = game, 0

    def convert(
        self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> TimeStep:
        timestep = super().convert(obs, reward, terminated, truncated, info)
        lost = (info["lives"] < self._lives) & (info["elapsed_step"] > 0)
        lost &= self._game.protocol == "nature"
        self._lives = info["lives"].copy()
        return timestep._replace(
            reward=self._game.reward_to_learn(timestep.reward),
            discount=timestep.discount * ~lost,
            info=timestep.info | {"raw_reward": info["reward"]},
        )


class Atari(EnvPool):
    """A batch of Atari games on envpool, under one of the published protocols."""

    fps = ale.FPS

    def __init__(
        self,
        game: Game,
        num_envs: int,
        options: Mapping[str, Any],
        render: bool = False,
        wanted: InfoRequest = NOTHING,
    ) -> None:
        if game.resize == "bilinear" and options.get("use_inter_area_resize"):
            raise InputError("atari_resize is bilinear, but use_inter_area_resize asks for areas.")
        if game.rewards == "raw" and options.get("reward_clip"):
            raise InputError("atari_rewards is raw, but reward_clip asks for clipped ones.")
        defaults = {"use_fire_reset": False, "use_inter_area_resize": game.resize == "area"}
        super().__init__(game.task, num_envs, defaults | game.settings(options), render, wanted)
        self._game, self.protocol = game, game.protocol
        self.simulator = f"envpool, {game.protocol} protocol"

    def action_names(self) -> tuple[str, ...]:
        return ale.action_names(self._game.rom, self._options.get("full_action_space", False))

    def rewards_to_learn(self, raw: Any) -> Any:
        return self._game.reward_to_learn(raw)

    def _frames(self, config: Any) -> int:
        return config.stack_num if config.gray_scale else 1

    def _wrap(self, pool: Any) -> Pool:
        return AtariPool(pool, self.spec, self.info, self._game)
