"""Brax, MuJoCo Playground, Jumanji, Craftax and gymnax as tasks.

Each suite's own wrappers lose an episode's final observation or treat its time limit as a
termination, so none of them is used: `JaxEnv` adds the resets and the limit.
"""

import copy
import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from purerl.envs.info import MASK
from purerl.envs.jax.env import Task
from purerl.envs.spaces import pack, space_of, spec_from_spaces
from purerl.errors import InputError, import_extra, suggest
from purerl.types import Array, PyTree

NO_LIMIT = 2**30


class Suite(Task):
    """The base of third-party suites' tasks. The state is (observation, the suite's own state).

    A subclass implements `_reset` and `_step`.
    """

    costly_start = True

    def _prepare(self, name: str, actions: Any) -> None:
        # Jitted, so that each is traced once.
        self._jit_reset, self._jit_step = jax.jit(self._reset), jax.jit(self._step)
        first = jax.eval_shape(self._jit_reset, key := jax.random.key(0))
        self.spec = spec_from_spaces(name, space_of(first[0]), actions)
        later = jax.eval_shape(self._jit_step, first[1], self.spec.action_bounds[0], key)[0]
        # A reset and a step often disagree on a field's type.
        self._dtypes = jax.tree.map(_common_type, first, later)

    def start(self, key: Array) -> PyTree:
        return jax.tree.map(jnp.asarray, self._jit_reset(key), self._dtypes)

    def observe(self, state: PyTree) -> PyTree:
        return state[0]

    def advance(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        state, reward, terminated, info = self._jit_step(state[1], action, key)
        return jax.tree.map(jnp.asarray, state, self._dtypes), reward, terminated, info

    def with_parameters(self, values: Mapping[str, Array]) -> Self:
        raise InputError("env_parameters: in JAX, only gymnax and a Task of your own have them.")

    def _reset(self, key: Array) -> tuple[PyTree, PyTree]:
        raise NotImplementedError

    def _step(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        raise NotImplementedError


def _common_type(one: Any, other: Any) -> Any:
    return one.dtype if one.dtype == other.dtype else jnp.result_type(one.dtype, other.dtype)


class Physics(Suite):
    """A Brax or MuJoCo Playground environment as a `Task`. Unwrapped, `done` means terminated."""

    def __init__(self, name: str, env: Any, episode_length: int) -> None:
        self._env, self.max_episode_steps = env, episode_length
        self._prepare(name, spaces.Box(-1, 1, (env.action_size,)))

    def _reset(self, key: Array) -> tuple[PyTree, PyTree]:
        return self._observed(self._env.reset(jax.random.key_data(key)))

    def _step(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        state = self._env.step(state, action)
        return self._observed(state), state.reward, state.done > 0, state.info | state.metrics

    def _observed(self, state: Any) -> tuple[PyTree, PyTree]:
        obs = state.obs
        if isinstance(obs, Mapping):  # a privileged part is for a critic alone
            obs = {key: part for key, part in obs.items() if "privileged" not in key}
        return obs, state


def brax(name: str, options: Mapping[str, Any]) -> Task:
    """Return a Brax environment as a `Task` of 1,000 steps. `options` go to its constructor."""
    suite = import_extra("brax.envs", "brax", name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System")  # which recommends Playground, each time
        env = suite.get_environment(known_id(name, suite._envs), **options)
    return Physics(name, env, 1_000)


def playground(name: str, options: Mapping[str, Any]) -> Task:
    """Return a MuJoCo Playground environment as a `Task`. `options` are keys of its config.

    It always runs on the JAX backend with no action repeat. Unknown options raise an `InputError`.
    """
    registry = import_extra("mujoco_playground", "playground", name).registry
    bare = known_id(name, registry.ALL_ENVS)
    config = registry.get_default_config(bare)
    # Warp's data has no axis of environments, so one of them could not be reset alone.
    fixed = {key: value for key, value in (("impl", "jax"), ("action_repeat", 1)) if key in config}
    if changed := [key for key in fixed if options.get(key, fixed[key]) != fixed[key]]:
        raise InputError(f"{name} runs with {changed[0]}={fixed[changed[0]]} only.")
    for key in {key.partition(".")[0] for key in options} - set(config):
        raise InputError(f"{name} has no option '{key}'.{suggest(key, config)}")
    config.update_from_flattened_dict({**options, **fixed})
    return Physics(name, registry.load(bare, config), config.episode_length)


class Jumanji(Suite):
    """A Jumanji environment as a `Task`.

    Jumanji reports its time limit as a termination, so true terminations come from a copy with no
    limit. Several agents act as one, with the sum of their rewards. If the mask covers combinations
    of several choices, each combination is one discrete action.
    """

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        suite = import_extra("jumanji", "jumanji", name)
        self._env = suite.make(known_id(name, suite.registered_environments()), **options)
        self.max_episode_steps = int(getattr(self._env, "time_limit", NO_LIMIT))
        self._endless = copy.copy(self._env)
        self._endless.time_limit = NO_LIMIT
        native, mask = self._env.action_spec, getattr(self._env.observation_spec, MASK, None)
        counts = np.asarray(getattr(native, "num_values", 0))
        self._joint = tuple(counts.tolist()) if counts.ndim == 1 else None
        self._joint = self._joint if mask is not None and mask.shape == self._joint else None
        low, high = (np.broadcast_to(x, native.shape) for x in (native.minimum, native.maximum))
        actions: Any
        if self._joint or not native.shape:
            actions = spaces.Discrete(math.prod(self._joint or [int(counts)]))
        elif np.dtype(native.dtype).kind == "f":
            actions = spaces.Box(low, high)
        else:
            actions = spaces.MultiDiscrete(high - low + 1, start=low)
        self._prepare(name, actions)

    def _reset(self, key: Array) -> tuple[PyTree, PyTree]:
        state, timestep = self._env.reset(jax.random.key_data(key))
        return self._observed(timestep), state

    def _step(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        action = jnp.stack(jnp.unravel_index(action, self._joint)) if self._joint else action
        action = action.astype(self._env.action_spec.dtype)
        # XLA computes the two calls' shared work once. Some tasks mutate the state passed in.
        terminated = self._endless.step(jax.tree.map(jnp.asarray, state), action)[1].last()
        state, timestep = self._env.step(state, action)
        info = dict(timestep.extras or {})
        return (self._observed(timestep), state), timestep.reward.sum(), terminated, info

    def _observed(self, timestep: Any) -> dict[str, Array]:
        leaves = jax.tree.leaves_with_path(timestep.observation)
        obs = {jax.tree_util.keystr(p, simple=True, separator="."): x for p, x in leaves}
        obs = {key: jnp.asarray(part, jnp.float32) for key, part in obs.items()}
        if "step_count" in obs and self.max_episode_steps < NO_LIMIT:  # it runs to thousands
            obs["step_count"] /= self.max_episode_steps
        return obs | ({MASK: obs[MASK].reshape(-1)} if self._joint else {})


class Craftax(Suite):
    """A Craftax environment as a `Task`. Termination is tested with the time limit lifted."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        suite = import_extra("craftax.craftax_env", "craftax", name)
        kinds = ("Symbolic", "Pixels")
        ids = [f"Craftax-{size}{kind}-v1" for size in ("", "Classic-") for kind in kinds]
        self._env = suite.make_craftax_env_from_name(known_id(name, ids), auto_reset=False)
        fields = [field.name for field in dataclasses.fields(self._env.default_params)]
        for key in options.keys() - set(fields):
            raise InputError(f"{name} has no option '{key}'.{suggest(key, fields)}")
        self._params = self._env.default_params.replace(**options)
        self.max_episode_steps = int(self._params.max_timesteps)
        self._prepare(name, spaces.Discrete(self._env.num_actions))

    def _reset(self, key: Array) -> tuple[PyTree, PyTree]:
        return self._env.reset_env(jax.random.key_data(key), self._params)

    def _step(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        key = jax.random.key_data(key)
        obs, state, reward, _, info = self._env.step_env(key, state, action, self._params)
        terminated = self._env.is_terminal(state, self._params.replace(max_timesteps=NO_LIMIT))
        return (obs, state), reward, terminated, info


_GYMNAX = "gymnax/"


class Gymnax(Task):
    """A gymnax environment as a `Task`. `params` defaults to the environment's `default_params`.

    gymnax's `step` replaces an episode's final observation with the next one's first, and before
    1.0 it has one flag for termination and the time limit. So this calls `step_env`, which never
    resets, and tests for termination with the time limit lifted.

    Examples:
        >>> import gymnax
        >>> env, params = gymnax.make("CartPole-v1")
        >>> purerl.envs.Gymnax(env, params.replace(max_steps_in_episode=50)).max_episode_steps
        50
    """

    def __init__(self, env: Any, params: Any = None) -> None:
        self._env, self._params = env, env.default_params if params is None else params
        self.max_episode_steps = int(self._params.max_steps_in_episode)
        key = jax.eval_shape(jax.random.key, 0)
        first = jax.eval_shape(lambda key: env.reset_env(key, self._params), key)
        observations, actions = env.observation_space(self._params), env.action_space(self._params)
        self.spec = spec_from_spaces(
            env.name, gymnasium_space(observations, first[0]), gymnasium_space(actions)
        )
        action = jax.ShapeDtypeStruct(self.spec.action_shape, self.spec.action_dtype)
        later = jax.eval_shape(lambda *x: env.step_env(*x, self._params)[:2], key, first[1], action)
        # A reset and a step often disagree on a field's type.
        self._dtypes = jax.tree.map(lambda a, b: jnp.result_type(a.dtype, b.dtype), first, later)

    @classmethod
    def named(cls, name: str, options: Mapping[str, Any]) -> Self:
        """Make the task `gymnax/Id`. `options` are its params' fields or constructor arguments."""
        gymnax = import_extra("gymnax", "gymnax", name)
        if name not in (known := [_GYMNAX + each for each in gymnax.registered_envs]):
            raise InputError(f"Unknown environment '{name}'.{suggest(name, known)}")
        try:
            return cls(*_make(gymnax, name, options))
        except InputError:
            raise
        except (TypeError, ValueError, LookupError, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{name} could not be made: {cause}") from error

    def start(self, key: Array) -> PyTree:
        """Return the state at the start of an episode, drawn with `key`."""
        return self._cast(self._env.reset_env(key, self._params))

    def observe(self, state: PyTree) -> Array:
        """Return a state's observation, of shape `spec.obs_shape`."""
        return pack(self.spec, jax.tree.map(lambda array: array[None], state[0]))[0]

    def advance(self, state: PyTree, action: Array, key: Array) -> tuple[PyTree, Array, Array]:
        """Take one step, and return the next state, the scalar reward and `terminated`."""
        # Some observations include the time left. XLA computes the calls' shared work once.
        obs, _, reward, *_ = self._env.step_env(key, state[1], action, self._params)
        endless = self._params.replace(max_steps_in_episode=NO_LIMIT)
        _, inner, _, terminated, _ = self._env.step_env(key, state[1], action, endless)
        return self._cast((obs, inner)), jnp.reshape(reward, ()), jnp.bool(terminated).reshape(())

    def with_parameters(self, values: Mapping[str, Array]) -> Self:
        """Return a copy with these fields of its params replaced."""
        known = [field.name for field in dataclasses.fields(self._params)]
        for name in values.keys() - (set(known) - {"max_steps_in_episode"}):
            raise InputError(f"env_parameters: '{name}' cannot be set.{suggest(name, known)}")
        task = copy.copy(self)
        task._params = self._params.replace(**values)
        return task

    def _transition(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        info = self._env.step_env(key, state[1], action, self._params)[-1]
        return (*self.advance(state, action, key), info)[:4]

    def _cast(self, state: PyTree) -> PyTree:
        return jax.tree.map(jnp.asarray, state, self._dtypes)


def _make(gymnax: Any, name: str, options: Mapping[str, Any]) -> tuple[Any, Any]:
    env, params = gymnax.make(bare := name.removeprefix(_GYMNAX))
    fields = {field.name for field in dataclasses.fields(params)}
    known = fields | inspect.signature(type(env)).parameters.keys()
    if unknown := options.keys() - known:
        raise InputError(f"{name} has no option '{min(unknown)}'.{suggest(min(unknown), known)}")
    if arguments := {key: value for key, value in options.items() if key not in fields}:
        env, params = gymnax.make(bare, **arguments)
    return env, params.replace(**{key: options[key] for key in fields & options.keys()})


def gymnasium_space(space: Any, sample: Any = None) -> Any:
    """Convert a space of gymnax or JaxMARL to Gymnasium's. One of an unknown kind stays as is.

    A `sample` array gives a `Box` of its own shape, which is unbounded unless it is uint8.
    """
    kind = type(space).__name__
    if kind == "Discrete" and not getattr(sample, "shape", ()):
        return spaces.Discrete(int(space.n))
    if kind == "MultiDiscrete" and sample is None:
        return spaces.MultiDiscrete(np.asarray(space.num_categories))
    if kind == "Dict" and sample is not None:
        return spaces.Dict(
            {key: gymnasium_space(each, sample[key]) for key, each in space.spaces.items()}
        )
    if kind == "Tuple" and sample is not None:
        return spaces.Tuple(map(gymnasium_space, space.spaces, sample))
    if getattr(sample, "dtype", None) == np.uint8:
        return spaces.Box(
            0, 255 if np.max(getattr(space, "high", 0)) == 255 else 1, sample.shape, np.uint8
        )
    if hasattr(sample, "shape"):
        return spaces.Box(-np.inf, np.inf, sample.shape)
    if kind == "Box":
        low, high = (np.full(space.shape, bound, np.float32) for bound in (space.low, space.high))
        return spaces.Box(low, high)
    return space


SUITES: dict[str, Callable[[str, Mapping[str, Any]], Task]] = {
    "brax/": brax,
    "playground/": playground,
    "jumanji/": Jumanji,
    "craftax/": Craftax,
    _GYMNAX: Gymnax.named,
}


def suite_task(name: str, options: Mapping[str, Any]) -> Task:
    """Return the `Task` for an id such as `brax/ant`, or raise an `InputError`.

    If all `options` are numbers or strings it is cached, so that a run's batches share it.
    """
    plain = all(isinstance(value, str | int | float) for value in options.values())
    return (_remembered if plain else _made)(name, **options)


def _made(name: str, /, **options: Any) -> Task:
    try:
        return SUITES[name[: name.index("/") + 1]](name, options)
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise InputError(f"{name} could not be made: {cause}") from error


_remembered = functools.lru_cache(4)(_made)


def known_id(name: str, ids: Iterable[str]) -> str:
    """Return an id without its suite's prefix, or raise an `InputError` if `ids` lacks it."""
    prefix, _, bare = name.partition("/")
    if name not in (known := [f"{prefix}/{each}" for each in ids]):
        raise InputError(f"Unknown environment '{name}'.{suggest(name, known)}")
    return bare
