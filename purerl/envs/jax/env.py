"""`Task`, the dynamics of one JAX environment, and `JaxEnv`, which batches and resets it."""

import collections
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from purerl import masks
from purerl._accel import Program
from purerl.envs import goals, spaces
from purerl.envs.base import Env, Wait, as_picture
from purerl.envs.info import LEGAL, NOTHING, InfoRequest, mask_in_obs, no_mask, read
from purerl.envs.spaces import pack
from purerl.errors import InputError, suggest
from purerl.types import Array, PyTree, Spec, TimeStep, where_rows

_MOST_TURNS = 16  # of the loop that starts costly episodes


class Task:
    """The base class for an environment written in JAX, as pure functions of any state pytree.

    Set `spec` and `max_episode_steps`, and implement `start`, `observe` and `advance`. For
    `action_mask`, add a method `action_masks(state)`. For hindsight replay, add
    `compute_reward(achieved_goal, desired_goal, info)`, and `compute_terminated` if a goal ends an
    episode.

    Attributes:
        costly_start: Whether to call `start` only where an episode has ended. That takes a loop,
            so by default it is computed for every environment in every step.

    Examples:
        >>> class Corridor(purerl.envs.Task):
        ...     spec, max_episode_steps = purerl.Spec.with_choices(2, obs_shape=(1,)), 20
        ...     def start(self, key): return jax.numpy.zeros(1)
        ...     def observe(self, x): return x
        ...     def advance(self, x, action, key): return x + action, -1.0, x[0] + action >= 5
        >>> purerl.envs.make(Corridor(), num_envs=8)
        <8 × Corridor on JAX>
    """

    spec: Spec
    max_episode_steps: int
    fps: float = 30
    action_names: tuple[str, ...] = ()
    costly_start: bool = False

    def start(self, key: Array) -> PyTree:
        """Return the state at the start of an episode, drawn with `key`."""
        raise NotImplementedError

    def observe(self, state: PyTree) -> PyTree:
        """Return a state's observation, of shape `spec.frame_shape`.

        For a frame stack, return only the newest frame. With `spec.parts`, return a dict or tuple.
        """
        raise NotImplementedError

    def advance(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        """Take one step, and return the next state, the scalar reward and `terminated`.

        A time limit is not a termination. An optional fourth value is `info`, a dict of arrays.
        For a `Dict` or `Tuple` action space, `action` is a dict or a tuple.
        """
        raise NotImplementedError

    def render(self, state: PyTree) -> np.ndarray:
        """Draw a state of NumPy arrays as uint8 `[H, W, 3]`. It is optional, and not traced.

        By default it raises an `InputError`.
        """
        raise InputError(f"{type(self).__name__} cannot be drawn: it has no render method.")

    def with_parameters(self, values: Mapping[str, Array]) -> Self:
        """Return a copy with these attributes replaced by traced scalars, for `env_parameters`."""
        for name in (name for name in values if not hasattr(self, name)):
            hint = suggest(name, (each for each in _attributes(self) if each[0] != "_"))
            raise InputError(f"env_parameters: {type(self).__name__} has no '{name}'.{hint}")
        vars(task := copy.copy(self)).update(values)
        return task

    def _transition(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        return self.advance(state, action, key)


def _attributes(task: Task) -> dict[str, Any]:
    """Return a task's instance and class attributes, copying lists, dicts and NumPy arrays."""
    inherited = {k: v for kind in type(task).__mro__[::-1] for k, v in vars(kind).items()}
    found = {k: v for k, v in inherited.items() if k[:2] != "__" and not callable(v)} | vars(task)
    return {
        k: copy.copy(v) if isinstance(v, list | dict | np.ndarray) else v for k, v in found.items()
    }


def _changed(before: dict[str, Any], task: Task) -> Iterator[str]:
    now = collections.ChainMap(vars(task), *map(vars, type(task).__mro__))  # type: ignore[arg-type]
    return (name for name, old in before.items() if not _same(old, now.get(name)))


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_same(old[key], new[key]) for key in old)
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return old.shape == new.shape and old.tobytes() == new.tobytes()
    return isinstance(old, int | float | str) and type(new) is type(old) and old == new


def _reads_input(program: Any) -> bool:
    return any(dce_jaxpr(program, [True] * len(program.outvars))[1])


class JaxState(NamedTuple):
    """A batch's state. `parameters` has each row's in this episode, and `planned` in its next."""

    task: PyTree
    obs: Array
    elapsed: Array
    last: Array
    key: Array
    parameters: dict[str, Array] | None = None
    planned: dict[str, Array] | None = None


class _Step(NamedTuple):
    task: PyTree
    elapsed: Array
    reward: Array
    ended: Array
    info: dict[str, Array]


class JaxEnv(Env):
    """A batch of `num_envs` copies of a `Task`. `max_episode_steps` replaces its time limit.

    It takes each action `repeats` times, as Gymnasium's `RepeatAction` does.
    """

    simulator = "JAX"
    pure = cheap = True

    def __init__(
        self,
        task: Task,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        name: str | None = None,
        wanted: InfoRequest = NOTHING,
        repeats: int = 1,
    ) -> None:
        self.task, self.num_envs, self._repeats = task, num_envs, repeats
        self._dtypes: dict[str, np.dtype] = {}  # of the parameters
        self._first: dict[str, Any] = {}  # the parameters that `spec.goals` has
        before = _attributes(task)
        self.spec = spaces.classify_uint8(task.spec, wanted.uint8, self._first_observations())
        self.name = name or type(task).__name__
        if repeats == 1:
            self.spec = self._with_goals(task)
        elif task.spec.frames > 1:
            raise InputError(f"{self.name} stacks its own frames, so it cannot repeat actions.")
        self._masked = wanted.mask and not mask_in_obs(self.spec)
        if self._masked and not hasattr(task, "action_masks"):
            raise no_mask(self.name, "method action_masks(state)")
        self.info = wanted.entries(self.name, jax.eval_shape(self._sample, None)[0])
        self.fps, self.team = task.fps, getattr(task, "team", None)
        self._compiled_with: dict[str, Any] | None = None
        self._set_by_tracing = set(_changed(before, task))
        self.recipe = {"env": task, "num_envs": num_envs, "max_episode_steps": max_episode_steps}
        self.time_limit = self._limit = max_episode_steps or task.max_episode_steps
        self._reset, self._step = Program(self._pure_reset), jax.jit(self._pure_step)

    def reset(self, key: Array) -> tuple[JaxState, TimeStep]:
        self.refuse_changes()
        return self._reset(key, self._rows_of_parameters())

    def step(self, state: JaxState, action: Array) -> tuple[JaxState, TimeStep]:
        return self._step(state, spaces.pack_action(self.spec, action))

    def send(self, state: JaxState, action: Array) -> Wait:
        result = self.step(state, action)
        return lambda: result

    def set_parameters(self, state: PyTree, values: Mapping[str, Any]) -> PyTree:
        for name, value in values.items():
            self._check_parameter(name, value)
        if self.spec.goals and not self.parameters:
            self._first = dict(values)
            typed: Any = {name: self._dtypes[name].type(x) for name, x in values.items()}
            self.spec = self._with_goals(self.task.with_parameters(typed))
        self.parameters = {**self.parameters, **values}

        def plan(node: Any) -> Any:
            is_own = isinstance(node, JaxState)
            return node._replace(planned=self._rows_of_parameters()) if is_own else node

        return jax.tree.map(plan, state, is_leaf=lambda node: isinstance(node, JaxState))

    def changes_goals(self, values: Mapping[str, Any]) -> bool:
        """Return whether `spec.goals`, which has the first parameters, reads one that differs."""
        changed = {
            k: x for k, x in {**self.parameters, **values}.items() if x != self._first.get(k)
        }
        for name, value in changed.items():
            self._check_parameter(name, value)

        def pay(changed: Mapping[str, Array]) -> Any:
            function: Any = self._with_goals(self.task.with_parameters(self._first | {**changed}))
            return function.goals(*jnp.zeros((2, 1, function.goals.part.size)))

        try:
            return _reads_input(jax.make_jaxpr(pay)(changed).jaxpr)
        except TypeError:  # it decides an if
            return True

    def _with_goals(self, task: Task) -> Spec:
        return goals.with_goals(self.spec, goals.TaskGoals, lambda name: getattr(task, name, None))

    def _check_parameter(self, name: str, value: Any) -> None:
        """Raise unless `value` is a number of the parameter's type, which the dynamics read."""
        if not isinstance(value, int | float) or not np.isfinite(value):
            raise InputError(f"env_parameters: in JAX, {name} should be a number, not {value!r}.")
        if name not in self._dtypes:
            old = getattr(self.task, name, None)
            whole = isinstance(old, int) and isinstance(value, int)
            dtype = np.dtype(bool if isinstance(value, bool) else np.int32 if whole else np.float32)
            try:
                program = jax.make_jaxpr(lambda x: self._sample({name: x}))(dtype.type(value)).jaxpr
            except TypeError as error:
                raise InputError(
                    f"env_parameters: {name} is traced, so it cannot set a shape or decide an if."
                ) from error
            if not _reads_input(program):
                raise InputError(f"env_parameters: no step or start of {self.name} reads {name}.")
            self._dtypes[name] = dtype
        if (dtype := self._dtypes[name]).kind != "f" and dtype.type(value) != value:
            raise InputError(
                f"env_parameters: {name} began as {dtype}, and cannot become {value!r}. Give its "
                "first value a decimal point."
            )

    def _rows_of_parameters(self) -> Any:
        rows = {k: np.full(self.num_envs, x, self._dtypes[k]) for k, x in self.parameters.items()}
        return rows or None

    def _each(self, method: str, parameters: PyTree) -> Callable[..., Any]:
        """Return a method of the task over rows, each of which has its own `parameters`."""

        def one(values: PyTree, *arguments: Any) -> Any:
            task = self.task.with_parameters(values) if values else self.task
            return getattr(task, method)(*arguments)

        return lambda *arguments: jax.vmap(one)(parameters, *arguments)

    def refuse_changes(self) -> None:
        if self._compiled_with is None:
            return
        if changed := set(_changed(self._compiled_with, self.task)) - self._set_by_tracing:
            raise InputError(
                f"{self.name}.{min(changed)} has changed, but a task's attributes are compiled "
                "into its programs. Name what varies in env_parameters, or make the environment "
                "anew and resume with it."
            )

    def render(self, state: JaxState) -> np.ndarray:
        first = jax.tree.map(lambda rows: np.asarray(rows)[0], state.task)
        return as_picture(self.task.render(first), self.name)

    def action_names(self) -> tuple[str, ...]:
        return self.task.action_names or super().action_names()

    def _first_observations(self) -> Iterator[Any]:
        with jax.ensure_compile_time_eval():
            keys = jax.random.split(jax.random.key(0), 32)
            obs = jax.jit(jax.vmap(lambda key: self.task.observe(self.task.start(key))))(keys)
        stacked = self.task.spec.frames > 1
        yield (
            np.repeat(np.asarray(obs)[:, None], self.task.spec.frames, 1)
            if stacked
            else jax.device_get(obs)
        )

    def _pure_reset(self, key: Array, given: PyTree) -> tuple[JaxState, TimeStep]:
        self._compiled_with = self._compiled_with or _attributes(self.task)
        keys = jax.random.split(key, self.num_envs + 1)
        task = self._each("start", given)(keys[1:])
        zeros = jnp.zeros(self.num_envs, jnp.float32)
        blank = jnp.zeros((self.num_envs, *self.spec.obs_shape), self.spec.obs_dtype)
        obs = self._observe(task, blank, jnp.ones(self.num_envs, bool), given)
        state = JaxState(
            task, obs, zeros.astype(jnp.int32), zeros.astype(bool), keys[0], given, given
        )
        info = {k: jnp.zeros((self.num_envs, *e.shape), jnp.float32) for k, e in self.info.items()}
        return state, TimeStep(obs, zeros, zeros + 1, state.last, info | self._legal(task, given))

    def _pure_step(self, state: JaxState, action: Array) -> tuple[JaxState, TimeStep]:
        chex.assert_shape(action, (self.num_envs, *self.spec.action_shape))
        keys, restart = jax.random.split(state.key, self.num_envs + 1), state.last
        # A step either advances or restarts, so the two can share a key.
        action = spaces.unpack_action(self.spec, self.spec.clip(action))
        given = where_rows(restart, state.planned, state.parameters)
        step = self._advance(state.task, state.elapsed, action, keys[1:], given)
        task = self._restarted(step.task, restart, keys[1:], given)
        elapsed = jnp.where(restart, 0, step.elapsed)
        terminated = step.ended & ~restart
        info = where_rows(restart, jax.tree.map(jnp.zeros_like, step.info), step.info)
        timestep = TimeStep(
            obs=self._observe(task, state.obs, restart, given),
            reward=jnp.where(restart, 0, step.reward).astype(jnp.float32),
            discount=(~terminated).astype(jnp.float32),
            last=terminated | (elapsed >= self._limit),
            info=info | self._legal(task, given),
        )
        fields = task, timestep.obs, elapsed, timestep.last, keys[0], given, state.planned
        return JaxState(*fields), timestep

    def _advance(self, task: PyTree, elapsed: Array, action: Any, keys: Array, given: Any) -> _Step:
        def once(task: PyTree, elapsed: Array, keys: Array) -> _Step:
            task, reward, ended, *info = self._each("_transition", given)(task, action, keys)
            return _Step(task, elapsed + 1, reward, ended, read(self.info, dict(*info)))

        def again(turn: Array, step: _Step) -> _Step:
            fresh = jax.vmap(jax.random.fold_in, (0, None))(keys, turn)
            later = once(step.task, step.elapsed, fresh)
            later = later._replace(reward=step.reward + later.reward)
            return where_rows(step.ended | (step.elapsed >= self._limit), step, later)

        first = once(task, elapsed, keys)
        return first if self._repeats == 1 else jax.lax.fori_loop(1, self._repeats, again, first)

    def _restarted(self, task: PyTree, restart: Array, keys: Array, given: Any) -> PyTree:
        if not self.task.costly_start:
            return where_rows(restart, self._each("start", given)(keys), task)
        count, size = self.num_envs, -(-self.num_envs // _MOST_TURNS)

        def start_some(carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
            task, waiting = carry
            (rows,) = jnp.nonzero(waiting, size=size, fill_value=count)
            some = jax.tree.map(lambda x: x[jnp.minimum(rows, count - 1)], (given, keys))
            fresh = self._each("start", some[0])(some[1])
            task = jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), task, fresh)
            return task, waiting.at[rows].set(False, mode="drop")

        return jax.lax.while_loop(lambda carry: carry[1].any(), start_some, (task, restart))[0]

    def _observe(self, task: PyTree, obs: Array, restart: Array, given: Any) -> Array:
        frame = self._each("observe", given)(task)
        is_packed = isinstance(frame, jax.Array) and not (self.spec.has_sets and frame.ndim > 2)
        frame = frame if is_packed else pack(self.spec, frame)
        chex.assert_shape(frame, (self.num_envs, *self.spec.frame_shape))
        return self.spec.push_frame(obs, frame.astype(self.spec.obs_dtype), restart)

    def _legal(self, task: PyTree, given: Any) -> dict[str, Array]:
        if not self._masked:
            return {}
        mask = self._each("action_masks", given)(task)
        return {LEGAL: masks.flat(self.spec, mask, f"The action mask of {self.name}")}

    def _sample(self, values: PyTree) -> tuple[dict[str, Array], PyTree]:
        """Return the `info` of one step with these parameters, and all else that the task gives."""
        task, key = self.task.with_parameters(values) if values else self.task, jax.random.key(0)
        action = spaces.unpack_action(self.spec, jnp.asarray(self.spec.action_bounds[0]))
        state = task.start(key)
        legal = self._legal(*jax.tree.map(lambda x: jnp.asarray(x)[None], (state, values)))
        results = task._transition(state, action, key)
        info = {key: x for key, x in dict(*results[3:]).items() if not isinstance(x, dict)}
        return info, (state, task.observe(state), legal, results[:3])
