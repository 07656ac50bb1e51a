"""`Trainer`: the jitted train step, over the fused, the pipelined or the offline loop."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp

from purerl._accel import CachedProgram
from purerl.agents.base import Agent
from purerl.agents.contract import differs, overrides, refuse_unused
from purerl.agents.state import TrainState, seed_from, seed_of
from purerl.envs.base import Env
from purerl.envs.goals import refuse_other_rewards
from purerl.envs.info import SUCCESS, SUCCESS_RATE, info_metric
from purerl.envs.no_simulator import NoSimulator
from purerl.errors import InputError, suggest
from purerl.jax_utils import on_cpu, same_structure, staged, transformed
from purerl.loops.checks import (
    check_agent,
    check_data,
    check_faults,
    check_not_donated,
    check_round,
    check_state,
    is_intact,
    mesh_for,
    size_in_bytes,
    with_timestep,
)
from purerl.loops.devices import DeviceMesh, Devices, Sharded
from purerl.loops.fused import Fused
from purerl.loops.offline import Offline
from purerl.loops.pipelined import Pipelined
from purerl.loops.state import (
    FAULTS,
    NEVER,
    Actor,
    EpisodeLog,
    Episodes,
    LoopState,
    UpdateTotals,
    dispatch_learn,
    restart_key,
)
from purerl.system.memory import keep_freed_memory
from purerl.types import Array, Dataset, Metrics, PyTree, Rollout, Spec

LoopName = Literal["auto", "fused", "pipelined"]

_EPISODE_SLOTS = 4096


class Trainer:
    """Trains an agent on a batch of environments, in rounds of one rollout and its learning.

    With an in-JAX environment and the fused loop, `init` and `step` are pure: they work under
    `jit`, `vmap` and `scan`.

    Args:
        env: None will do for an offline agent, which never steps it.
        data: Logged steps from `read_data`, for an offline agent or one with a replay buffer.
        loop: `"auto"` is fused for in-JAX and cheap envpool tasks, and on a CPU for Gymnasium's
            environments unless a `lag` is asked for. It is pipelined for the rest.
        lag: Rounds by which learning trails acting in the pipelined loop, so that the two can
            overlap: 0 or 1. The default is 1 if the agent allows it. On a CPU or on several
            devices, that also needs rollouts of one step.
        devices: The number of devices, over all hosts of `jax.distributed`, that share the
            environments, the replay buffer and each batch. Every host makes the same calls.
        deterministic: Whether results are bitwise reproducible on a GPU too, which is slower.

    Attributes:
        agent: The agent, with the task's defaults for the settings that were not given.
        steps_per_round: `agent.rollout_length * env.num_envs`.
        max_episodes_per_round: The most episodes that can end in one round.
        max_rounds: The most rounds in one `step` for which `episodes` still has every episode.

    Examples:
        >>> trainer = purerl.Trainer(purerl.PPO(), purerl.envs.make("purerl/CartPole-v1", 16))
        >>> state, metrics = trainer.step(trainer.init(jax.random.key(0)), rounds=2)
        >>> int(metrics["steps"])
        2048
    """

    def __init__(
        self,
        agent: Agent,
        env: Env | None = None,
        *,
        data: Dataset | None = None,
        loop: LoopName = "auto",
        lag: int | None = None,
        devices: int = 1,
        deterministic: bool = False,
    ) -> None:
        if loop not in (names := ("auto", "fused", "pipelined")):
            raise InputError(f"Unknown loop '{loop}'.{suggest(loop, names)}")
        if env is None and data is None:
            raise InputError("A Trainer needs an environment, or data.")
        env = env or NoSimulator(data.spec, data.name)  # type: ignore[union-attr]
        agent = _on_task(agent, env)
        check_data(agent, env, data, devices, loop)
        check_agent(agent, env, devices)
        self.env, self.data, self.deterministic = env, data, deterministic
        self.devices = Devices() if devices == 1 else mesh_for(devices, env, loop)
        best = "offline" if agent.offline else _best_loop(env, lag, devices)
        self.loop: str = best if loop == "auto" else loop
        pays = agent.rollout_length == 1 or (devices == 1 and not on_cpu())
        self.lag = (self._max_lag(agent) if pays else 0) if lag is None else lag
        if env.groups > 1 and (self.loop == "fused" or devices > 1):
            raise InputError("env_groups works only in the pipelined loop, on one device.")
        self._loop: Any = Fused(env, deterministic) if self.loop == "fused" else None
        self._loop = Offline(deterministic) if agent.offline else self._loop
        self._form: Any = None
        self._assigned, self._obstacle, self._traced = agent, "", False
        self._adopt(agent)

    @property
    def agent(self) -> Agent:
        """The agent in use. Assign another, and the next call uses it.

        A change that the current state cannot hold, such as to `widths` or `capacity`, needs a new
        `init`, and `step` raises until then.
        """
        return self._assigned

    @agent.setter
    def agent(self, agent: Agent) -> None:
        if self._traced and not transformed():
            raise InputError(
                "A function has been jitted around this trainer, and would keep the earlier agent. "
                "Make a new Trainer for the new one, and keep the state."
            )
        agent = _on_task(agent, self.env)
        check_agent(agent, self.env, self.devices.count)
        self._check_lag(agent)
        self._assigned, self._obstacle = agent, self._switch(agent)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("env", "data", "loop", "lag", "devices", "deterministic") and differs(
            getattr(self, name, value), value
        ):
            raise InputError(
                f"trainer.{name} cannot change. Make a new Trainer, and go on from "
                "state = trainer.restart(state)."
            )
        super().__setattr__(name, value)

    def init(self, key: Array) -> LoopState:
        """Return a new state from `key`: fresh parameters, an empty buffer and new episodes."""
        if self._obstacle:
            self._adopt(self._assigned)
            self._obstacle = ""
        fresh = _start.jitted(self.deterministic)
        train, replay, actor, faults, env_key = fresh(
            self._for_call(), key, *self._sizes, self.data
        )
        return self._reset(LoopState(train, replay, actor, faults), env_key)

    def step(self, state: LoopState, rounds: int = 1) -> tuple[LoopState, Metrics]:
        """Run `rounds` rounds. How rounds are grouped into calls never changes the result.

        The replay buffer `state.replay` is updated in place, so continue from the returned state.

        Returns:
            The new state, and scalars: the totals `steps`, `updates` and `episodes`; `return_mean`
            over the last 100 episodes (NaN before the first), and likewise `success_rate` and
            each `info_KEY`; each schedule's value; and the agent's own metrics as means over this
            call's updates (0 if it made none).
        """
        if isinstance(rounds, int) and rounds < 1:
            raise InputError(f"rounds should be at least 1, not {rounds}.")
        check_not_donated(state)
        agent = self._for_call()
        state, learnt = self._loop.step(agent, state, rounds)
        state = self.devices.place(state, self.env.pure)
        metrics = _metrics(agent, state.train, state.actor.episodes, learnt)
        if SUCCESS in self.env.logged and not self.env.gives_success:
            del metrics[SUCCESS_RATE]
        for name in (info_metric(key)[0] for key in self.env.never_given & self.env.logged.keys()):
            metrics[name] = jnp.float32(jnp.nan)
        return state, metrics

    def step_with(self, agent: Agent, state: LoopState, rounds: Any) -> tuple[LoopState, Metrics]:
        """Return the state and metrics after `rounds` traced rounds of `agent`, with no checks.

        `agent` may differ from the trainer's own only in its leaf values.
        """
        state, learnt = self._loop.step(agent, state, rounds)
        return state, _metrics(agent, state.train, state.actor.episodes, learnt)

    def restart(self, state: LoopState) -> LoopState:
        """Truncate the running episodes, as a time limit does, and reset the environments.

        Use it to continue a run in a new simulator. The truncated episodes are not logged. A
        rollout that is pending under a lag is learnt from first.
        """
        check_not_donated(state)
        if state.pending is not None:
            state, _ = dispatch_learn(self._agent, state, state.pending, self.deterministic)
        memory = self._in_use.init_memory(self.env.spec, self.env.num_envs)
        actor = state.actor._replace(
            memory=memory, episodes=state.actor.episodes.without_under_way()
        )
        replay = self._agent.end_episodes(state.replay)
        state = state.replace(replay=replay, actor=actor, pending=None)
        return self._reset(state, restart_key(actor.key, state.train))

    def set_env_parameters(self, state: LoopState, **values: Any) -> LoopState:
        """Change `parameters` that the environments were made with, from their next episodes on.

        On Gymnasium and in JAX nothing is compiled again. On envpool it is a `restart`.
        """
        core = self.env.core
        for name in values.keys() - core.parameters.keys():
            hint = suggest(name, core.parameters) if core.parameters else ""
            raise InputError(f"{core.name} was not made with the parameter '{name}'.{hint}")
        refuse_other_rewards(self.agent, self.env, values)
        actor = state.actor._replace(env=self.env.set_parameters(state.actor.env, values))
        if core.resets_for_parameters:
            return self.restart(state)
        actor = jax.device_put(actor) if self.devices.count == 1 else actor
        return self.devices.place(state.replace(actor=actor), self.env.pure)

    def collect(self, state: LoopState) -> tuple[LoopState, Rollout]:
        """Collect one rollout `[T, B, ...]` without learning. Return the state and the rollout."""
        return self._loop.collect(self._for_call(), state)

    def held_out_metrics(self, state: LoopState) -> Metrics:
        """Return an offline agent's loss and action error on the data's held-out rows, if any."""
        if not (self.data and self._in_use.offline and len(self.data.held_out)):
            return {}
        return _held_out(self._agent, state.train, state.replay, self.data.held_out)

    def episodes(self, state: LoopState, since: int = 0) -> Episodes:
        """Return finished episodes `[N]` from number `since`. At least the last 4,096 are kept."""
        return state.actor.episodes.read(since, int(state.train.episodes))

    def check(self, state: LoopState) -> None:
        """Raise a `RunError` if training has met a fault.

        A fault is a NaN or infinite observation, reward or parameter, a mask with no legal action,
        a masked action that was taken, or an overflow of the step counter.
        """
        check_faults(state, self.env.name)

    def _salvage_replay(self, state: LoopState) -> PyTree:
        """Return the replay buffer after `step(state)` has raised, or None if it is lost."""
        replay, self._loop.surviving_replay = self._loop.surviving_replay, None
        return next(filter(is_intact, (replay, state.replay)), None)

    def _reset(self, state: LoopState, key: Array) -> LoopState:
        self.env.core.in_training = True
        env_state, timestep = self.env.reset(key)
        timestep = timestep if self.env.pure else self.devices.upload(timestep)
        actor = state.actor._replace(env=env_state, timestep=timestep)
        if self.devices.count == 1:
            actor = jax.device_put(actor)
        return self.devices.place(state.replace(actor=actor), self.env.pure)

    def _max_lag(self, agent: Agent) -> int:
        return 0 if self.loop == "fused" else min(agent.max_lag, 1)

    def _check_lag(self, agent: Agent) -> None:
        if not 0 <= self.lag <= (most := self._max_lag(agent)):
            who = "The fused loop" if self.loop == "fused" else type(agent).__name__
            raise InputError(f"lag: {who} allows a lag of at most {most}, not {self.lag}.")

    def _adopt(self, agent: Agent, keep_shapes: bool = False) -> None:
        """Make `agent` the one in use and size the loop for it, or raise and change nothing.

        With `keep_shapes` its state must have the current shapes, and otherwise must fit in memory.
        """
        self._check_lag(agent)
        # Each episode takes a reset step too.
        episodes = math.ceil(agent.rollout_length / 2) * self.env.num_envs
        logged = tuple(self.env.logged.items())
        sizes = self.env.spec, self.env.num_envs, max(_EPISODE_SLOTS, episodes), logged
        placed = self._on_device(agent)
        shapes = _start.eval_shape(placed, jax.eval_shape(jax.random.key, 0), *sizes, self.data)
        form = jax.tree.structure(shapes), [(x.shape, x.dtype) for x in jax.tree.leaves(shapes)]
        if keep_shapes and form != self._form:
            raise InputError("The current state has other networks, optimisers or sizes.")
        if not keep_shapes:
            sharing = self.devices.hosts if on_cpu() else self.devices.count
            check_state(agent, fresh := LoopState(*shapes[:4]), sharing)
            check_round(
                agent, with_timestep(fresh, self.env), self.env.num_envs, self.devices.count
            )
        self._in_use, self._agent, self._sizes, self._form = agent, placed, sizes, form
        self.steps_per_round = agent.rollout_length * (1 if agent.offline else self.env.num_envs)
        self.max_episodes_per_round, self.max_rounds = episodes, sizes[2] // episodes
        self.replay_bytes = size_in_bytes(shapes[1]) - size_in_bytes(
            getattr(shapes[1], "data", None)
        )
        if self.env.spec.has_images and on_cpu():
            keep_freed_memory()
        if self.loop == "pipelined":
            self._loop = Pipelined(self.env, self.lag, self.devices, self.deterministic)

    def _switch(self, agent: Agent) -> str:
        """Switch to `agent` and return "", or return why the current state does not allow it."""
        earlier = dict(self._in_use.items())
        for name, value in agent.items():
            if name in agent._fixed_at_start and differs(value, earlier.get(name, value)):
                return f"The current state was made for the earlier agent.{name}."
        try:
            if not same_structure(agent, self._in_use):
                self._adopt(agent, keep_shapes=True)
        except InputError as error:
            return str(error)
        self._in_use, self._agent = agent, self._on_device(agent)
        return ""

    def _on_device(self, agent: Agent) -> Any:
        """Return the agent with its leaves on the device, and on a mesh wrapped in `Sharded`."""
        with jax.ensure_compile_time_eval():
            agent = jax.device_put(agent)
        return Sharded(agent, self.devices.mesh) if isinstance(self.devices, DeviceMesh) else agent

    def _for_call(self) -> Any:
        if self._obstacle:
            raise InputError(
                f"The new trainer.agent cannot take over. {self._obstacle} Start anew with "
                "trainer.init, or assign the earlier agent again."
            )
        self.env.core.refuse_changes()
        self._traced = self._traced or staged()
        return self._agent


def _best_loop(env: Env, lag: int | None, devices: int) -> LoopName:
    if devices > 1:
        return "fused" if env.pure else "pipelined"
    served = env.core.in_python and not lag and env.core.can_relay()
    return "fused" if env.cheap or served else "pipelined"


def _on_task(agent: Agent, env: Env) -> Agent:
    agent = agent.for_task(env)._adapted_to(env.spec)
    refuse_unused(agent, env.spec)
    return agent


def fresh_state(
    agent: Agent,
    key: Array,
    spec: Spec,
    num_envs: int,
    slots: int,
    logged: Any,
    data: Dataset | None = None,
) -> tuple[TrainState, PyTree, Actor, Array, Array]:
    """Return a new run's train state, replay buffer, actor, faults and environment key.

    The episode log has `slots` places and the `logged` info keys. No environment is reset yet.
    """
    agent_key, actor_key, env_key = jax.random.split(key, 3)
    train: Any = agent.init(agent_key, spec)
    if overrides(getattr(agent, "_inner", agent), "init") and getattr(train.seed, "shape", ()) == (
        2,
    ):
        unseeded = (train.seed == seed_of(train.params)).all()  # as for a zero-filled table
        train = train.replace(seed=jnp.where(unseeded, seed_from(agent_key), train.seed))
    memory, log = (
        agent.init_memory(spec, num_envs),
        EpisodeLog.create(num_envs // spec.rows_per_game, slots, dict(logged)),
    )
    unset: Any = None
    actor = Actor(unset, unset, memory, log, actor_key, jnp.zeros(2))
    faults = jnp.full(len(FAULTS), NEVER, jnp.int32)
    replay = agent.init_replay(train, num_envs)
    if data is not None:
        train, replay = agent.with_data(train, replay, data)
        actor = actor._replace(rewards=jnp.stack([data.reward.min(), data.reward.max()]))
    return train, replay, actor, faults, env_key


_start = CachedProgram(fresh_state, runs_once=True, static_argnums=(2, 3, 4, 5))


@CachedProgram
def _held_out(agent: Any, train: TrainState, replay: PyTree, index: Array) -> Metrics:
    return agent.held_out_metrics(train, replay, index)


@CachedProgram
def _metrics(agent: Agent, train: TrainState, log: EpisodeLog, learnt: UpdateTotals) -> Metrics:
    means = {name: value / jnp.maximum(learnt.updates, 1) for name, value in learnt.sums.items()}
    return {
        **means,
        **{name: agent.now(schedule, train) for name, schedule in agent.schedules().items()},
        "steps": train.steps,
        "updates": train.updates,
        "episodes": train.episodes,
        **log.recent_means(train.episodes),
    }
