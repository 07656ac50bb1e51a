"""The jitted train step, over either loop."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from purerl.agents.base import Agent, TrainState
from purerl.envs.base import Env
from purerl.envs.host import HostEnv
from purerl.errors import InputError, RunError, suggest
from purerl.loops.devices import Devices, Several
from purerl.loops.episodes import EpisodeLog, Episodes
from purerl.loops.fused import Fused
from purerl.loops.memory import check_fits, size_in_bytes
from purerl.loops.pipelined import Pipelined
from purerl.loops.sharded import Sharded
from purerl.loops.state import FAULTS, NEVER, Actor, Learnt, LoopState, dispatch_learn, restart_key
from purerl.programs import Program, current_device, repeatable
from purerl.types import Array, Metrics, PyTree, Rollout, Spec

LoopName = Literal["auto", "fused", "pipelined"]

_EPISODE_SLOTS = 4096
_SMALL_STATE_BYTES = 20e6


class Trainer:
    """Joins an agent and an environment. A round is one rollout and the learning that follows it.

    With an in-JAX environment and the fused loop, `init` and `step` are pure: they work under
    `jit`, `vmap` and `scan`.

    Args:
        loop: `"auto"` is fused for in-JAX and cheap envpool tasks, and pipelined for the rest.
        lag: Rounds by which acting trails learning in the pipelined loop, so that the two can
            overlap: 0 or 1. By default 1 where the agent allows it, but on a CPU, whose cores the
            two would share, only if a rollout is one step.
        devices: How many share the environments, the replay and each batch, over all the hosts of
            `jax.distributed`. Every host makes the same calls.
        deterministic: Whether a seed has to fix every bit on a GPU too, which is slower.

    Attributes:
        steps_per_round: `agent.rollout_length * env.num_envs`.
        max_episodes_per_round: The most that can end in one.
        max_rounds: The most rounds in one `step` after which `episodes` is sure to miss none.
    """

    def __init__(
        self,
        agent: Agent,
        env: Env,
        *,
        loop: LoopName = "auto",
        lag: int | None = None,
        devices: int = 1,
        deterministic: bool = False,
    ) -> None:
        if loop not in (names := ("auto", "fused", "pipelined")):
            raise InputError(f"Unknown loop '{loop}'.{suggest(loop, names)}")
        agent.check(env.spec, env.num_envs)
        _check_schedules(agent)
        self.agent, self.env, self.deterministic = agent, env, deterministic
        self.devices = Devices() if devices == 1 else _several(devices, agent, env, loop)
        fusing = env.cheap if devices == 1 else env.pure
        self.loop = ("fused" if fusing else "pipelined") if loop == "auto" else loop
        most = 0 if self.loop == "fused" else min(agent.max_lag, 1)
        pays = agent.rollout_length == 1 or (devices == 1 and current_device().platform != "cpu")
        self.lag = (most if pays else 0) if lag is None else lag
        if not 0 <= self.lag <= most:
            who = "The fused loop" if self.loop == "fused" else type(agent).__name__
            raise InputError(f"lag: {who} allows a lag of at most {most}, not {lag}.")
        if env.groups > 1 and (self.loop == "fused" or devices > 1):
            raise InputError("env_groups take turns only in the pipelined loop, on one device.")

        self.steps_per_round = agent.rollout_length * env.num_envs
        # Each episode takes a reset step too.
        self.max_episodes_per_round = math.ceil(agent.rollout_length / 2) * env.num_envs
        slots = max(_EPISODE_SLOTS, self.max_episodes_per_round)
        self.max_rounds = slots // self.max_episodes_per_round
        self._sizes = env.spec, env.num_envs, slots
        self._loop = Fused(env) if self.loop == "fused" else Pipelined(env, self.lag, self.devices)
        key = jax.eval_shape(jax.random.key, 0)
        shapes = _start.usual.eval_shape(self._agent, key, *self._sizes)
        self.replay_bytes = size_in_bytes(shapes[1])
        sharing = self.devices.hosts if current_device().platform == "cpu" else devices
        check_fits(self.replay_bytes // sharing)
        check_fits(size_in_bytes(shapes[0]), "Lower agent.widths.", "The train state")
        self._small = size_in_bytes(shapes[:2]) < _SMALL_STATE_BYTES

    def init(self, key: Array) -> LoopState:
        """Fresh parameters, an empty replay and new episodes, all fixed by `key`."""
        fresh = _start if self._small else _start.usual
        with repeatable(self.deterministic):
            train, replay, actor, faults, env_key = fresh(self._agent, key, *self._sizes)
        return self._reset(LoopState(train, replay, actor, faults), env_key)

    def step(self, state: LoopState, rounds: int = 1) -> tuple[LoopState, Metrics]:
        """Run `rounds` rounds. How rounds are grouped into calls never changes the result.

        `state.replay` is updated in place, so go on from the state returned.

        Returns:
            The new state, and scalars: the totals `steps`, `updates` and `episodes`; `return_mean`
            over the last 100 episodes (NaN before the first); each schedule's value; and the
            agent's own metrics as means over this call's updates (0 if it made none).
        """
        if isinstance(rounds, int) and rounds < 1:
            raise InputError(f"rounds should be at least 1, not {rounds}.")
        return self.step_with(self._agent, state, rounds)

    def step_with(self, agent: Agent, state: LoopState, rounds: Any) -> tuple[LoopState, Metrics]:
        with repeatable(self.deterministic):
            state, learnt = self._loop.step(agent, state, rounds)
        state = self.devices.place(state, self.env.pure)
        return state, _metrics(agent, state.train, state.actor.episodes, learnt)

    def restart(self, state: LoopState) -> LoopState:
        """Cut off the episodes under way, as by a time limit, and start new ones.

        This is how a run goes on in a simulator other than the one that it was stepping. The cut
        episodes are not logged.
        """
        if state.pending is not None:
            with repeatable(self.deterministic):
                state, _ = dispatch_learn(self._agent, state, state.pending)
        memory = self.agent.init_memory(self.env.spec, self.env.num_envs)
        actor = state.actor._replace(
            memory=memory, episodes=state.actor.episodes.without_under_way()
        )
        replay = self._agent.end_episodes(state.replay)
        state = state.replace(replay=replay, actor=actor, pending=None)
        return self._reset(state, restart_key(actor.key, state.train))

    def collect(self, state: LoopState) -> tuple[LoopState, Rollout]:
        """Act for one rollout and advance the counters, without storing or learning."""
        with repeatable(self.deterministic):
            return self._loop.collect(self._agent, state)

    def episodes(self, state: LoopState, since: int = 0) -> Episodes:
        """Finished episodes from number `since` on; of a long run, the last 4,096 or more."""
        return state.actor.episodes.read(since, int(state.train.episodes))

    def check(self, state: LoopState) -> None:
        """Raise a `RunError` if an observation, reward or parameter was ever NaN or infinite, or
        if the step counter has overflowed.
        """
        steps = np.asarray(state.faults).reshape(-1, len(FAULTS)).min(axis=0)
        if steps.min() == NEVER:
            return
        what = FAULTS[steps.argmin()]
        if what == "overflow":
            raise RunError(f"The step counter overflowed: a run can have {NEVER - 1:,} steps.")
        if what == "parameter":
            raise RunError(
                f"A parameter became NaN or infinite at step {steps.min():,}. Try a lower "
                "agent.learning_rate, or set agent.max_grad_norm."
            )
        raise RunError(f"{self.env.name} gave a NaN or infinite {what} at step {steps.min():,}.")

    def _reset(self, state: LoopState, key: Array) -> LoopState:
        env_state, timestep = self.env.reset(key)
        timestep = timestep if self.env.pure else self.devices.upload(timestep)
        actor = state.actor._replace(env=env_state, timestep=timestep)
        if self.devices.count == 1:
            actor = jax.device_put(actor)
        return self.devices.place(state.replace(actor=actor), self.env.pure)

    @functools.cached_property
    def _agent(self) -> Any:
        """The agent with its numbers on the device, so that no call uploads them again."""
        with jax.ensure_compile_time_eval():
            agent = jax.device_put(self.agent)
        return Sharded(agent, self.devices.mesh) if isinstance(self.devices, Several) else agent


def _several(count: int, agent: Agent, env: Env, loop: str) -> Several:
    if not isinstance(count, int) or count < 1:
        raise InputError(f"devices should be an integer of at least 1, not {count!r}.")
    if env.num_envs % count:
        raise InputError(f"num_envs should be a multiple of devices, {count}, not {env.num_envs}.")
    if loop not in ("auto", needed := "fused" if env.pure else "pipelined"):
        raise InputError(f"loop: on several devices, {env.name} needs the {needed} loop.")
    try:
        agent.check(env.spec, env.num_envs // count)
    except InputError as error:
        raise InputError(f"On each of the {count} devices, {error}") from error
    devices = Several(count)
    if isinstance(env, HostEnv):
        env.rows = devices.own_rows(env.num_envs)
    return devices


def _check_schedules(agent: Agent) -> None:
    count = jax.ShapeDtypeStruct((), jnp.int32)
    for name, schedule in agent.schedules().items():
        try:
            jax.eval_shape(lambda count, schedule=schedule: schedule(count, count), count)
        except jax.errors.JAXTypeError as error:
            raise InputError(
                f"agent.{name}: the function is traced, so it cannot branch on the step or pass "
                "it to Python's math. Use jax.numpy, such as jnp.where in place of if."
            ) from error


def _fresh(
    agent: Agent, key: Array, spec: Spec, num_envs: int, slots: int
) -> tuple[TrainState, PyTree, Actor, Array, Array]:
    agent_key, actor_key, env_key = jax.random.split(key, 3)
    train = agent.init(agent_key, spec)
    memory, log = agent.init_memory(spec, num_envs), EpisodeLog.create(num_envs, slots)
    unset: Any = None
    actor = Actor(unset, unset, memory, log, actor_key, jnp.zeros(2))
    faults = jnp.full(len(FAULTS), NEVER, jnp.int32)
    return train, agent.init_replay(train, num_envs), actor, faults, env_key


_start = Program(_fresh, effort=0, static_argnums=(2, 3, 4))


@jax.jit
def _metrics(agent: Agent, train: TrainState, log: EpisodeLog, learnt: Learnt) -> Metrics:
    means = {name: value / jnp.maximum(learnt.updates, 1) for name, value in learnt.sums.items()}
    return {
        **means,
        **{name: agent.now(schedule, train) for name, schedule in agent.schedules().items()},
        "steps": train.steps,
        "updates": train.updates,
        "episodes": train.episodes,
        "return_mean": log.recent_mean(train.episodes),
    }
