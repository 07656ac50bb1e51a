"""Atari games on ale-py, which is slower than envpool but can save and restore the emulator."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import ale_py
import numpy as np
from ale_py import roms

from purerl.envs.atari.games import Game, Resize
from purerl.envs.host import HostEnv, HostState
from purerl.envs.info import NOTHING, InfoRequest, read
from purerl.errors import InputError, suggest
from purerl.types import Spec, TimeStep

SIZE, FRAMES, REPEAT = 84, 4, 4
FPS = 60 / REPEAT
_DEFAULTS: dict[str, Any] = {"full_action_space": False, "max_episode_steps": 27_000}  # 30 minutes
_OPTIONS = ("noop_max", "repeat_action_probability", *_DEFAULTS)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Snapshot:
    """A saved state of an Atari game, from which play can continue.

    Attributes:
        game: The ROM's name.
        score: The episode's score so far.
        obs: The frame stack `[4, 84, 84]` that the agent saw.
        screen: The colour screen `[H, W, 3]`.
        emulator: The emulator's state, as bytes `[N]`.
    """

    game: str
    score: float
    obs: np.ndarray = dataclasses.field(repr=False)
    screen: np.ndarray = dataclasses.field(repr=False)
    emulator: np.ndarray = dataclasses.field(repr=False)


def _emulator(rom: str, seed: int = 0, stickiness: float = 0.0) -> Any:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    emulator = ale_py.ALEInterface()
    emulator.setInt("random_seed", seed)
    emulator.setFloat("repeat_action_probability", stickiness)
    emulator.loadROM(str(roms.get_rom_path(rom)))
    return emulator


def _actions(emulator: Any, full: bool) -> list[Any]:
    return list(emulator.getLegalActionSet() if full else emulator.getMinimalActionSet())


def action_names(rom: str, full: bool) -> tuple[str, ...]:
    return tuple(action.name for action in _actions(_emulator(rom), full))


@functools.cache
def _resize_weights(length: int, resize: Resize) -> Any:
    """Return the sparse matrix `[84, length]` that resizes one side of a frame."""
    import scipy.sparse  # every run imports this module, and few resize a frame

    scale, pixel = length / SIZE, np.arange(length) + 0.5
    distance = np.abs((np.arange(SIZE)[:, None] + 0.5) * scale - pixel)
    if resize == "area":  # the overlap of each source pixel with each resized one
        weights = np.clip((scale + 1) / 2 - distance, 0, 1) / scale
    else:
        weights = np.maximum(1 - distance, 0)
    return scipy.sparse.csr_array(weights.astype(np.float32))


def _shrink(screen: np.ndarray, resize: Resize) -> np.ndarray:
    """Resize a screen `[H, W]` to uint8 `[84, 84]`, by area or bilinearly, as OpenCV does."""
    for _ in range(2):
        screen = _resize_weights(screen.shape[1], resize) @ screen.T
    return np.rint(screen).astype(np.uint8)


class Player:
    """One ale-py emulator. `start` and `step` return the reward, the discount and `last`."""

    def __init__(self, env: "Ale", seed: int) -> None:
        self._env, self._random = env, np.random.default_rng(seed)
        self._ale = _emulator(env.rom, seed, env.options["repeat_action_probability"])
        self._actions = _actions(self._ale, env.options["full_action_space"])

    def start(self) -> tuple[float, float, bool]:
        ale, origin = self._ale, self._env.origin
        ale.reset_game()
        if origin is None:
            for _ in range(1 + self._random.integers(self._env.options["noop_max"])):
                ale.act(ale_py.Action.NOOP)
            frame = _shrink(ale.getScreenGrayscale(), self._env.game.resize)
            self.obs, self.score = np.stack([frame] * FRAMES), 0.0
        else:
            ale.restoreState(ale_py.ALEState(origin.emulator.tobytes()))
            self.obs, self.score = origin.obs, origin.score
        self._elapsed, self._ended = 0, False
        return 0.0, 1.0, False

    def step(self, action: int) -> tuple[float, float, bool]:
        if self._ended:
            return self.start()
        ale, reward, screens = self._ale, 0.0, []
        lives = ale.lives()
        for frame in range(REPEAT):
            reward += ale.act(self._actions[action])
            if (over := ale.game_over()) or frame >= REPEAT - 2:
                screens.append(ale.getScreenGrayscale())
            if over:
                break
        newest = _shrink(np.max(screens, axis=0), self._env.game.resize)
        self.obs = np.concatenate([self.obs[1:], newest[None]])
        self.score, self._elapsed = self.score + reward, self._elapsed + 1
        self._ended = over or self._elapsed >= self._env.options["max_episode_steps"]
        lost = self._env.protocol == "nature" and ale.lives() < lives
        return reward, float(not (over or lost)), self._ended

    def info(self) -> dict[str, Any]:
        """Return `lives`, `ram` and `elapsed_step`, as in envpool's `info`."""
        return {
            "lives": self._ale.lives(),
            "ram": self._ale.getRAM(),
            "elapsed_step": self._elapsed,
        }

    def screen(self) -> np.ndarray:
        origin = self._env.origin  # a restored emulator shows nothing until it has acted
        return origin.screen if origin and not self._elapsed else self._ale.getScreenRGB()

    def snapshot(self) -> Snapshot:
        # Leave out the random generator, so that sticky actions follow each emulator's own seed.
        state = np.frombuffer(self._ale.cloneState(include_rng=False).serialize(), np.uint8)
        return Snapshot(
            game=self._env.rom, score=self.score, obs=self.obs, screen=self.screen(), emulator=state
        )


class Games:
    """A `Simulator` that steps a batch of ale-py emulators one after another."""

    def __init__(self, env: "Ale", seeds: list[int]) -> None:
        self._game, self._entries = env.game, env.info
        self.games = [Player(env, seed) for seed in seeds]
        self._results = [game.start() for game in self.games]

    def send(self, action: np.ndarray) -> None:
        self._results = [game.step(a) for game, a in zip(self.games, action, strict=True)]

    def recv(self) -> TimeStep:
        reward, discount, last = np.array(self._results, np.float32).T
        obs: Any = np.stack([game.obs for game in self.games])
        to_learn = self._game.reward_to_learn(reward)
        infos = [game.info() for game in self.games] if self._entries else []
        info = read(self._entries, {k: np.array([i[k] for i in infos]) for k in self._entries})
        return TimeStep(obs, to_learn, discount, last > 0, info | {"raw_reward": reward})

    def render(self) -> np.ndarray:
        return self.games[0].screen()


class Ale(HostEnv):
    """A batch of Atari games on ale-py. It matches `pool.Atari` up to rounding in the pixels.

    Attributes:
        origin: If set, every episode starts from this snapshot.
    """

    fps = FPS
    origin: Snapshot | None = None

    def __init__(
        self, game: Game, num_envs: int, options: Mapping[str, Any], wanted: InfoRequest = NOTHING
    ) -> None:
        task, rom, protocol = game.task, game.rom, game.protocol
        for key in options:
            if key not in _OPTIONS:
                raise InputError(
                    f"On ale-py, {task} has no option '{key}'.{suggest(key, _OPTIONS)}"
                )
        self.name, self.rom, self.protocol, self.num_envs = task, rom, protocol, num_envs
        self.game, self.options = game, _DEFAULTS | game.settings(options)
        self.simulator = f"ale-py, {protocol} protocol"
        self.info = wanted.entries(task, {"lives": 0, "ram": np.zeros(128), "elapsed_step": 0})
        shape, actions = (FRAMES, SIZE, SIZE), len(self.action_names())
        self.spec = Spec.with_choices(actions, obs_shape=shape, obs_dtype="uint8", frames=FRAMES)

    def action_names(self) -> tuple[str, ...]:
        return action_names(self.rom, self.options["full_action_space"])

    def rewards_to_learn(self, raw: np.ndarray) -> np.ndarray:
        return self.game.reward_to_learn(raw)

    def start_from(self, snapshot: Snapshot) -> None:
        if snapshot.game != self.rom:
            raise InputError(f"The snapshot is of the game {snapshot.game}, not of {self.rom}.")
        self.origin = snapshot

    def _start(self, seeds: list[int]) -> tuple[HostState, TimeStep]:
        games = Games(self, seeds)
        return HostState(games), games.recv()
