"""Use a policy without learning: evaluation, acting, and health metrics on held-out states."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purerl import masks
from purerl._accel import CachedProgram
from purerl.agents.base import Agent, Mode, legal_values
from purerl.agents.state import TrainState
from purerl.envs.base import Env
from purerl.envs.info import SUCCESS, info_metric
from purerl.envs.spaces import random_actions
from purerl.errors import InputError, NotFiniteError, RunError
from purerl.jax_utils import transformed, typed_like
from purerl.loops.packing import Packed, pack, unpack
from purerl.loops.state import LoopState, reset_recurrent_state
from purerl.types import Array, Metrics, PyTree, TimeStep

Watch = Callable[[PyTree, TimeStep, PyTree], None]

# Where an environment has no time limit, this keeps a run's evaluation from going on for ever.
LONGEST_EVALUATION_EPISODE = 100_000
_SUSPICIOUSLY_LONG = 5_000
_ENDLESS = 1_000_000


class Evaluation(NamedTuple):
    """The unclipped return and the length of each episode played, `[episodes]`."""

    returns: np.ndarray
    lengths: np.ndarray

    def summary(self) -> dict[str, Any]:
        """Return `return_mean`, `return_std` and `episodes`, as numbers or traced scalars."""
        plain: Any = jnp.asarray if isinstance(self.returns, jax.core.Tracer) else float
        return {
            "return_mean": plain(self.returns.mean()),
            "return_std": plain(self.returns.std()),
            "episodes": self.returns.size,
        }


def evaluate(
    agent: Agent, state: TrainState, env: Env, key: Array, episodes: int, watch: Watch | None = None
) -> Evaluation:
    """Play exactly `episodes` episodes with the evaluation policy, and return their scores.

    It resets `env`, but does not disturb a `Trainer`'s episodes. Each environment's share is fixed
    in advance, since taking the first to finish would favour short episodes. After the reset and
    each step, `watch` is called with the environments' state, the time step and the policy's
    recurrent state.

    With an in-JAX environment it is pure, and works under `jit`, `vmap` and `scan`. There it sums
    in float32, and gives NaN where it would have raised.

    Examples:
        >>> env, agent = purerl.envs.make("purerl/CartPole-v1", 2), purerl.DQN(widths=[])
        >>> def score(key):
        ...     return purerl.evaluate(agent, agent.init(key, env.spec), env, key, 3).returns
        >>> jax.jit(jax.vmap(score))(jax.random.split(jax.random.key(0), 4)).shape
        (4, 3)
    """
    if episodes < 1:
        raise InputError(f"episodes should be at least 1, not {episodes}.")
    agent = agent.for_task(state.spec)
    if transformed():
        if watch or not env.pure:
            raise InputError(
                "Under jit or vmap, evaluate needs an in-JAX environment and no watch."
            )
        return _evaluate_in_jax(agent, state, env, key, episodes)
    with env.for_evaluation() as unused:
        return _evaluate_on_host(agent, state, unused, key, episodes, watch)[0]


def scores(
    agent: Agent,
    state: TrainState,
    env: Env,
    key: Array,
    episodes: int,
    watch: Watch | None = None,
    deterministic: bool = False,
) -> dict[str, Any]:
    """Evaluate, and return `return_mean`, `return_std`, `episodes` and each `info` key's mean.

    `watch` is called at each step. `deterministic` asks for bitwise reproducible GPU programs, and
    does not change the policy.
    """
    result, info = _evaluate_on_host(agent, state, env, key, episodes, watch, deterministic)
    kept = {key: values for key, values in info.items() if key != SUCCESS or env.gives_success}
    kept |= {key: np.zeros(0) for key in env.never_given & kept.keys()}
    return result.summary() | {k: _mean(v) for k, v in map(info_metric, kept, kept.values())}


def _mean(values: np.ndarray) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def check_finite_params(state: TrainState) -> None:
    """Raise if a parameter is not finite. Such a policy may still give ordinary actions."""
    floats = (
        x for x in jax.tree.leaves(state.params) if jnp.issubdtype(jnp.result_type(x), jnp.floating)
    )
    if not all(np.isfinite(leaf).all() for leaf in floats):
        raise NotFiniteError("A parameter of the policy is NaN or infinite.")


def _evaluate_on_host(
    agent: Agent,
    state: TrainState,
    env: Env,
    key: Array,
    episodes: int,
    watch: Watch | None,
    deterministic: bool = False,
) -> tuple[Evaluation, dict[str, np.ndarray]]:
    def refuse_nan(what: str, values: Any) -> None:
        if not np.isfinite(values).all():
            when = f"in the evaluation at step {int(state.steps):,}"
            raise NotFiniteError(f"{env.name} gave a NaN or infinite {what} {when}.")

    check_finite_params(state)
    env.core.refuse_changes()
    count = env.num_envs // env.spec.rows_per_game
    remaining = episode_shares(episodes, count)
    env_key, key, memory = _start(agent, state, key, env.num_envs)
    env_state, timestep = env.reset(env_key)
    watch = watch or (lambda *_: None)
    watch(env_state, timestep, memory)
    (policy,), last = pack((jax.device_put(agent), state), join=False), np.zeros(count, bool)
    score, length = np.zeros(count), np.zeros(count, int)
    returns, lengths, logged = [], [], env.logged
    info: dict[str, Any] = dict.fromkeys(logged, 0.0)
    finished: dict[str, list[np.ndarray]] = {name: [] for name in logged}
    act = _act_packed.jitted(deterministic)
    while remaining.any():
        if state.spec.obs_dtype != "uint8":
            refuse_nan("observation", timestep.obs)
        action, memory, key = act(policy, timestep.obs, timestep.last, memory, key)
        env_state, timestep = env.send(env_state, action)()
        watch(env_state, timestep, memory)
        games = env.spec.by_game(timestep)
        score = np.where(last, 0, score + np.asarray(games.raw_reward))
        length = np.where(last, 0, length + 1)
        for name, how in logged.items():
            earlier = info[name] if how == "sum" else 0.0
            info[name] = np.where(last, 0, earlier + np.asarray(games.info[name], float))
        last = np.asarray(games.last)
        if (longest := length.max()) == _SUSPICIOUSLY_LONG and not env.time_limited:
            warnings.warn(
                f"{env.name} has no time limit, and an episode of evaluation has lasted "
                f"{longest:,} steps. A run cuts each off at {LONGEST_EVALUATION_EPISODE:,}. Set "
                "max_episode_steps, or eval.max_episode_steps, to end them sooner.",
                stacklevel=1,
            )
        if longest > _ENDLESS:
            raise RunError(
                f"An episode of {env.name} has not ended in {_ENDLESS:,} steps. Set "
                "max_episode_steps to fewer."
            )
        if (counted := last & (remaining > 0)).any():
            returns.append(score[counted])
            lengths.append(length[counted])
            for name, values in finished.items():
                values.append(info[name][counted])
            remaining -= counted
    result = Evaluation(np.concatenate(returns), np.concatenate(lengths))
    refuse_nan("reward", result.returns)
    return result, {name: np.concatenate(values) for name, values in finished.items()}


def episode_shares(episodes: int, num_envs: int) -> np.ndarray:
    """Return how many of the episodes each environment `[B]` is to play."""
    return episodes // num_envs + (np.arange(num_envs) < episodes % num_envs)


class _Games(NamedTuple):
    """The loop carry of an in-JAX evaluation. `score`, `length` and `remaining` are `[B]`."""

    env: PyTree
    timestep: TimeStep
    memory: PyTree
    key: Array
    score: Array
    length: Array
    remaining: Array
    result: Any


def _evaluate_in_jax(
    agent: Agent, state: TrainState, env: Env, key: Array, episodes: int
) -> Evaluation:
    """Evaluate in one traced loop, playing the same episodes in the same order as on the host.

    An episode that meets a non-finite observation or an empty mask, or never ends, scores NaN.
    """

    def step(games: _Games) -> _Games:
        obs, last = games.timestep.obs, games.timestep.last
        action, memory, key = _act(agent, state, obs, last, games.memory, games.key)
        env_state, timestep = env.step(games.env, action)
        finite = jnp.isfinite(obs).reshape(len(obs), -1).all(axis=-1)
        if (legal := masks.split(state.spec, obs)[1]) is not None:
            finite &= ~masks.stuck(state.spec, legal)
        last, now = env.spec.by_game(games.timestep).last, env.spec.by_game(timestep)
        finite = finite.reshape(count, -1).all(axis=-1)
        score = jnp.where(last, 0, games.score + jnp.where(finite, now.raw_reward, jnp.nan))
        length = jnp.where(last, 0, games.length + 1)
        counted = now.last & (games.remaining > 0)
        slot = jnp.where(counted, episodes - games.remaining.sum() + counted.cumsum() - 1, episodes)
        pairs = zip(games.result, (score, length), strict=True)
        result = tuple(whole.at[slot].set(new, mode="drop") for whole, new in pairs)
        remaining = games.remaining - counted
        later = _Games(env_state, timestep, memory, key, score, length, remaining, result)
        return typed_like(later, games)

    def unfinished(games: _Games) -> Array:
        return games.remaining.any() & (games.length.max() <= _ENDLESS)

    env_key, key, memory = _start(agent, state, key, env.num_envs)
    count = env.num_envs // env.spec.rows_per_game
    sums = jnp.zeros(count, jnp.float32), jnp.zeros(count, jnp.int32)
    shares = jnp.asarray(episode_shares(episodes, count), jnp.int32)
    blank = jnp.full(episodes, jnp.nan, jnp.float32), jnp.zeros(episodes, jnp.int32)
    start = _Games(*env.reset(env_key), memory, key, *sums, shares, blank)
    return Evaluation(*jax.lax.while_loop(unfinished, step, start).result)


@functools.partial(jax.jit, static_argnames="mode")
def choose_actions(
    policy: Packed,
    obs: Array,
    memory: PyTree,
    starts: Array | None,
    words: Array | None,
    mode: Mode,
) -> tuple[Array, PyTree]:
    """Return actions in the environment's units for `obs [B, ...]`, and the new recurrent state.

    `policy` holds an agent and its state, and `words [2]` are the data of any random key. A
    recurrent state `memory` is first reset where `starts [B]` is true. None is a fresh one.
    """
    ((agent, state),) = unpack(policy)
    if memory is None or starts is None:
        memory = agent.init_memory(state.spec, len(obs))
    else:
        memory = reset_recurrent_state(agent, state.spec, memory, starts)
    key = (
        jax.random.key(0) if words is None else jax.random.wrap_key_data(words, impl="threefry2x32")
    )
    action, memory, _ = agent.act(state, obs, key, memory, mode)
    return state.spec.to_env(action), memory


values_of = jax.jit(legal_values)


@functools.partial(CachedProgram, static_argnums=(3,))
def _start(agent: Agent, state: TrainState, key: Array, count: int) -> tuple[Array, Array, PyTree]:
    env_key, key = jax.random.split(key)
    return env_key, key, agent.init_memory(state.spec, count)


def _act(
    agent: Agent, state: TrainState, obs: Array, last: Array, memory: PyTree, key: Array
) -> tuple[Array, PyTree, Array]:
    key, now = jax.random.split(key)
    action, memory, _ = agent.act(state, obs, now, memory, "eval")
    return state.spec.to_env(action), reset_recurrent_state(agent, state.spec, memory, last), key


@CachedProgram
def _act_packed(policy: Packed, *step: Any) -> tuple[Array, PyTree, Array]:
    """Return the evaluation actions, next recurrent state and next key, from a packed policy.

    `policy` holds the agent and its state. `step` is `obs`, `last`, the recurrent state and a key.
    """
    return _act(*unpack(policy)[0], *step)


_STATES = 64
_LEAST_STEPS = 32


def random_legal_actions(env: Env, timestep: TimeStep, random: np.random.Generator) -> Any:
    """Return uniformly random legal actions `[B, ...]` for a time step."""
    _, legal = masks.split(env.spec, np.asarray(timestep.obs))
    return random_actions(env.spec, env.num_envs, random, legal)


def held_out_states(env: Env, key: Array) -> np.ndarray:
    """Return observations `[64, ...]` from random play, to track values on (Mnih et al., 2015)."""
    random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    state, timestep = env.reset(key)
    seen = []
    for _ in range(max(_LEAST_STEPS, -(-_STATES // env.num_envs))):
        state, timestep = env.step(state, random_legal_actions(env, timestep, random))
        seen.append(np.array(timestep.obs))
    return random.permutation(np.concatenate(seen))[:_STATES]


def vital_signs(
    agent: Agent, state: LoopState, held_out: Array, deterministic: bool
) -> dict[str, float]:
    """Return `agent.vitals` on `held_out` and current observations, and the rewards' range.

    The range is `reward_min` and `reward_max` so far. `deterministic` is the compiler's option.
    """
    actor = state.actor
    signs = _signs.jitted(deterministic)(
        agent, state.train, state.replay, held_out, actor.timestep.obs, actor.rewards
    )
    return {name: value.item() for name, value in jax.device_get(signs).items()}


@CachedProgram
def _signs(
    agent: Agent, train: TrainState, replay: PyTree, held_out: Array, now: Array, rewards: Array
) -> Metrics:
    signs = agent.vitals(train, replay, jnp.concatenate([held_out, now[:_STATES]]))
    return signs | {"reward_min": rewards[0], "reward_max": rewards[1]}
