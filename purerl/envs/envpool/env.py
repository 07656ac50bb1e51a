"""envpool's tasks as an `Env`, and one envpool task as a Gymnasium environment."""

import contextlib
import dataclasses
import functools
import importlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import envpool
import gymnasium
import jax
import numpy as np

from purerl import _accel
from purerl.envs import goals
from purerl.envs import info as infos
from purerl.envs.envpool import opengl
from purerl.envs.host import HostEnv, HostState, Relay, stage
from purerl.envs.info import MASK, NOTHING, Entry, InfoRequest, mask_in_obs, no_mask
from purerl.envs.spaces import classify_uint8, pack, spec_from_spaces, with_grids
from purerl.errors import InputError, suggest
from purerl.types import MAX_STEPS, Array, Spec, TimeStep

# Options that would break the order of rows, the seeding or the reset convention.
_RESERVED = {"num_envs", "batch_size", "seed", "env_seed", "max_num_players", "episodic_life"}
# The families that obey max_episode_steps. The others ignore it.
_OBEY_TIME_LIMIT = "atari", "box2d", "classic_control", "minigrid", "mujoco"
# Jumanji's tasks that have a time limit, which envpool reports as a termination.
_TIMED = (
    *("Cleaner", "Connector", "LevelBasedForaging", "Maze", "MMST", "PacMan", "RobotWarehouse"),
    *("RubiksCube", "SearchAndRescue", "SlidingTilePuzzle", "Snake", "Sokoban", "Tetris"),
)
_FPS = {"Acrobot": 15, "BipedalWalker": 50, "CartPole": 50, "LunarLander": 50}


def families() -> dict[str, str]:
    """Return the family of each envpool task, such as `atari` or `box2d`, by its id."""
    specs = envpool.registration.registry.specs.items()
    return {task: entry[0].removeprefix("envpool.") for task, entry in specs}


def time_limit(task: str) -> int | None:
    return envpool.registration.registry.specs[task][2].get("max_episode_steps")


def has_xla() -> bool:
    """Return whether this is Linux and envpool's interface for compiled programs imports."""
    try:
        importlib.import_module("envpool.python.xla_template")
    except (ImportError, AttributeError):
        return False
    return sys.platform == "linux"


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide the warning that Gymnasium gives for envpool's own float64 bounds."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")
        yield


@functools.cache  # an Atari game's spec takes a third of a second
def option_names(task: str) -> frozenset[str]:
    return frozenset(envpool.make_spec(task).config._fields) - _RESERVED


def render_options(task: str) -> dict[str, Any]:
    if not families()[task].startswith("mujoco"):
        return {"render_mode": "rgb_array"}
    if not opengl.works():
        raise InputError(
            f"Drawing {task} needs an OpenGL driver with EGL, and none works here. Without a "
            "GPU, install Mesa's: on Debian or Ubuntu, apt install libegl-mesa0 libgl1-mesa-dri"
        )
    opengl.load()
    return {"render_mode": "rgb_array", "render_width": 400, "render_height": 300}


def _blank_info(native: Any) -> dict[str, np.ndarray]:
    """Return zero-filled `info` for one environment, keyed as in envpool's Gymnasium interface."""
    return {
        key.removeprefix("info:"): np.zeros([n for n in array.shape if n >= 0], array.dtype)
        for key, array in native.state_array_spec.items()
        if key == "elapsed_step" or (key.startswith("info:") and "." not in key)
    }


def _with_rows(timestep: TimeStep, rows: np.ndarray, new: TimeStep) -> TimeStep:
    timestep = jax.tree.map(np.array, timestep)
    for whole, part in zip(*map(jax.tree.leaves, (timestep, new)), strict=True):
        whole[rows] = part
    return timestep


class Pool:
    """A `Simulator` over one synchronous envpool, which is deterministic and keeps its row order.

    Attributes:
        limit: A time limit that envpool ignores for this task, so that this class enforces it.
        times_out_at: The step at which envpool reports its own time limit as a termination.
    """

    limit: int | None = None
    times_out_at: int | None = None

    def __init__(
        self, pool: Any, spec: Spec, entries: Mapping[str, Entry], repeats: int = 1
    ) -> None:
        self._cut = np.zeros(0, np.int32)  # the rows whose episodes `limit` has just ended
        self.pool, self.spec, self._entries, self._repeats = pool, spec, entries, repeats
        self._action: Any = None

    def send(self, action: np.ndarray) -> None:
        self.pool.send(action)
        self._action = action

    def recv(self) -> TimeStep:
        results = self.pool.recv()
        timestep, under_way = self.convert(*results), None
        if self._repeats > 1 or self.limit:
            under_way = results[-1]["elapsed_step"] > 0
        if under_way is not None and len(rows := self._cut):
            obs, info = self.pool.reset(rows)
            nothing = np.zeros(len(rows), bool)
            timestep = _with_rows(
                timestep, rows, self.convert(obs, 0.0 * nothing, nothing, nothing, info)
            )
            under_way[rows] = False
        if under_way is not None and self._repeats > 1:
            timestep = self._repeated(timestep, under_way)
        if self.limit:  # a row that also ended by itself is reset twice, which is harmless
            self._cut = np.flatnonzero(timestep.last).astype(np.int32)
        return timestep

    def _repeated(self, timestep: TimeStep, under_way: np.ndarray) -> TimeStep:
        """Repeat the last action in the rows that are `under_way [B]`, until their episodes end.

        It takes up to `repeats − 1` more steps, and returns the latest time step with summed
        rewards.
        """
        for _ in range(self._repeats - 1):
            if not len(rows := np.flatnonzero(under_way & ~timestep.last).astype(np.int32)):
                break
            later = self.convert(*self.pool.step(self._action[rows], rows))
            later = later._replace(reward=later.reward + timestep.reward[rows])
            timestep = _with_rows(timestep, rows, later)
        return timestep

    def render(self) -> np.ndarray:
        return self.pool.render()[0]

    def convert(
        self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> TimeStep:
        """Convert Gymnasium-style step results `[B, ...]`, NumPy or JAX, to a `TimeStep`.

        It also enforces `limit`, and treats a termination at `times_out_at` as a truncation.
        """
        last = terminated | truncated
        if self.times_out_at:
            terminated = terminated & (info["elapsed_step"] < self.times_out_at)
        if self.limit:
            last = last | (info["elapsed_step"] >= self.limit)
        # At a reset, dm_control's tasks leave whatever was in memory as the reward, even a NaN.
        where: Any = np.where if isinstance(reward, np.ndarray) else jax.numpy.where
        return TimeStep(
            obs=pack(self.spec, obs),
            reward=where(info["elapsed_step"] == 0, 0, reward).astype(np.float32),
            discount=(~terminated).astype(np.float32),
            last=last,
            info=infos.read(self._entries, info),
        )


class EnvPool(HostEnv):
    """A batch of one envpool task. A pool's seeds are fixed, so `reset` makes a new pool.

    It takes each action `repeats` times, as Gymnasium's `RepeatAction` does.
    """

    simulator, resets_for_parameters = "envpool", True

    def __init__(
        self,
        task: str,
        num_envs: int,
        options: Mapping[str, Any],
        render: bool = False,
        wanted: InfoRequest = NOTHING,
        repeats: int = 1,
    ) -> None:
        self._repeats = repeats
        self.name, self.num_envs, self._options = task, num_envs, dict(options)
        try:
            known = option_names(task)
        except (ImportError, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"envpool cannot load {task} on this machine: {cause}") from error
        for key in options:
            if key not in known:
                raise InputError(f"{task} has no option '{key}' to set.{suggest(key, known)}")
        if families()[task] == "classic_control":  # waking a second thread takes longer than a step
            self._options.setdefault("num_threads", 1)
        self._limit = None
        if not families()[task].startswith(_OBEY_TIME_LIMIT):
            self._limit = options.get("max_episode_steps")
            own = time_limit(task) or MAX_STEPS
            if self._limit and self._limit > own and families()[task] != "toy_text":
                raise InputError(
                    f"max_episode_steps: envpool's {task} ends its episodes after {own:,} steps, "
                    f"which can be lowered but not raised to {self._limit:,}."
                )
        if render:
            self._options |= render_options(task)
        self.fps = _FPS.get(task.partition("-v")[0], self.fps)
        with quietly():
            try:
                native = envpool.make_spec(task, **options)
            except (TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"envpool refused the options {options} for {task}.") from error
            spaces = native.gymnasium_observation_space, native.gymnasium_action_space
        if (players := native.config.max_num_players) > 1:
            raise InputError(
                f"{task} is a game of {players} players, and an agent here acts alone. Wrap it as "
                "a Gymnasium environment that plays the others."
            )
        self.spec = spec_from_spaces(task, *spaces, frames=self._frames(native.config))
        self._plain_options, self._form = (
            dict(options),
            (self.spec.obs_shape, self.spec.action_high),
        )
        self.spec = classify_uint8(self.spec, wanted.uint8, ())
        if wanted.uint8 == "auto" and families()[task] == "minigrid":
            self.spec = with_grids(self.spec)
        if "Fetch" in task and goals.goal_part(self.spec):
            config = native.config
            distance = goals.Distance(config.distance_threshold, config.reward_type == "sparse")
            self.spec = dataclasses.replace(self.spec, goals=distance if repeats == 1 else None)
        self.info = wanted.entries(task, _blank_info(native))
        if wanted.mask and not mask_in_obs(self.spec):
            raise no_mask(f"On envpool, {task}", f"info['{MASK}']")
        # The XLA interface writes 64-bit values into 32-bit buffers.
        arrays = [*native.state_array_spec.values(), *native.action_array_spec.values()]
        narrow = all(np.dtype(array.dtype).itemsize <= 4 for array in arrays)
        self.cheap = narrow and not self.spec.has_images
        if self.cheap and not has_xla():
            self.cheap = False
            warnings.warn(
                "envpool has no XLA interface here, so it is stepped from Python, which is slower.",
                stacklevel=1,
            )
        self.time_limited = native.config.max_episode_steps < MAX_STEPS
        self.time_limit = native.config.max_episode_steps if self.time_limited else None

    def set_parameters(self, state: Any, values: Mapping[str, Any]) -> Any:
        if families()[self.name] == "atari":
            return super().set_parameters(state, values)
        other = EnvPool(self.name, 1, self._plain_options | dict(values), repeats=self._repeats)
        if (other.spec.obs_shape, other.spec.action_high) != self._form:
            raise InputError(f"env_parameters: with {dict(values)}, {self.name} has other spaces.")
        if not self.parameters:
            self.spec = dataclasses.replace(self.spec, goals=other.spec.goals)
        self._options, self._limit = self._options | other._options, other._limit
        self._plain_options, self.time_limit = other._plain_options, other.time_limit
        self.parameters = {**self.parameters, **values}
        return state

    def changes_goals(self, values: Mapping[str, Any]) -> bool:
        """Return whether `spec.goals`, which has the first parameters, is wrong for these."""
        return EnvPool(self.name, 1, self._plain_options | {**values}).spec.goals != self.spec.goals

    def _frames(self, config: Any) -> int:
        return 1

    def _wrap(self, pool: Any) -> Pool:
        return Pool(pool, self.spec, self.info, self._repeats)

    def _start(self, seeds: list[int]) -> tuple[HostState, TimeStep]:
        with quietly():
            pool = envpool.make_gymnasium(
                self.name, num_envs=len(seeds), seed=seeds, **self._options
            )
            simulator = self._wrap(pool)
            simulator.limit, bare = self._limit, self.name.removeprefix("Jumanji/")
            if families()[self.name] == "jumanji" and bare.startswith(_TIMED):
                simulator.times_out_at = time_limit(self.name)
            pool.async_reset()
            return HostState(simulator), simulator.recv()

    def _traced_step(self, state: HostState, action: Array) -> tuple[HostState, TimeStep]:
        if state.relayed or not self._through_xla:
            return super()._traced_step(state, action)
        simulator: Any = state.simulator
        handle, results = stage(simulator.pool.xla()[-1], state.handle, action)
        return state.replace(handle=handle), simulator.convert(*results)

    @property
    def _through_xla(self) -> bool:
        # envpool's XLA interface cannot step a subset of the environments.
        return self.cheap and self._repeats == 1 and not self._limit

    def _new_relay(self, simulator: Any) -> Relay:
        """Wrap envpool's XLA step in a relay, so that no address is compiled into the program.

        If that step cannot be used, it returns the base class's relay through Python.
        """
        if not self._through_xla:
            return super()._new_relay(simulator)
        relay, pool, slots, shapes = _accel.load_kernel("relay"), simulator.pool, {}, {}
        for name, (address, (_, results), (on_cpu, _)) in pool._xla():
            slots[name] = relay.for_capsule(pool, on_cpu, int.from_bytes(address, sys.byteorder))
            shapes[name] = [jax.ShapeDtypeStruct(*each[::-1]) for each in results]

        def step(handle: Array, action: Array) -> tuple[Array, TimeStep]:
            pool._check_action(parts := pool._from(action))
            sent = slots["send"](shapes["send"], handle, *parts)
            handle, *arrays = slots["recv"](shapes["recv"], *sent)
            return handle, simulator.convert(*pool._to(arrays, reset=False, return_info=True))

        return Relay(step, tuple(slot.number for slot in slots.values()), simulator)


class OneOfPool(gymnasium.Env):
    """One envpool environment as a `gymnasium.Env`, for tasks that Gymnasium cannot make here."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self, task: str, options: Mapping[str, Any], render_mode: str | None = None
    ) -> None:
        with quietly():
            native = envpool.make_spec(task, **options)
            self.observation_space = native.gymnasium_observation_space
            self.action_space = native.gymnasium_action_space
        self._task, self.render_mode = task, render_mode
        self._options = {**options, **(render_options(task) if render_mode else {})}
        limit = native.config.max_episode_steps
        self.spec = gymnasium.envs.registration.EnvSpec("envpool", max_episode_steps=limit)
        self._pool: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None or self._pool is None:  # a pool's seed is fixed when it is made
            seed = int(self.np_random.integers(2**31))
            with quietly():
                self._pool = envpool.make_gymnasium(self._task, seed=seed, **self._options)
        return _first(self._pool.reset())

    def step(self, action: Any) -> Any:
        space: Any = self.action_space
        batch = np.asarray(action, space.dtype).reshape(1, *space.shape)
        if not np.isfinite(batch).all() or (batch.dtype.kind != "f" and batch[0] not in space):
            raise ValueError(f"{action} is not among {space}.")  # envpool might crash
        return _first(self._pool.step(batch))

    def render(self) -> Any:
        return self._pool.render()[0]


def _first(results: Any) -> Any:
    return jax.tree.map(lambda rows: rows[0], results)
