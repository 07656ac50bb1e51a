"""A `Trainer`'s checks: of its settings, of faults in a state, and of memory use."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purerl import masks
from purerl.agents.base import Agent
from purerl.envs.base import Env
from purerl.envs.host import HostEnv
from purerl.envs.no_simulator import NoSimulator
from purerl.errors import InputError, NotFiniteError, RunError
from purerl.jax_utils import current_device
from purerl.loops.devices import DeviceMesh
from purerl.loops.state import FAULTS, NEVER, LoopState, learn_program, rollout_shapes
from purerl.schedules import Schedule
from purerl.system.hardware import free_memory
from purerl.types import Dataset, PyTree, Spec, TimeStep

_HUGE = 1e6


def mesh_for(count: int, env: Env, loop: str) -> DeviceMesh:
    """Return a mesh of `count` devices, and tell a host `env` which of its rows are this host's.

    It raises unless `count` divides `num_envs`, and `loop` is `"auto"` or suits the simulator.
    """
    if not isinstance(count, int) or count < 1:
        raise InputError(f"devices should be an integer of at least 1, not {count!r}.")
    if env.spec.players:
        raise InputError("devices: a game of several agents trains on one device.")
    if env.num_envs % count:
        raise InputError(f"num_envs should be a multiple of devices, {count}, not {env.num_envs}.")
    if loop not in ("auto", needed := "fused" if env.pure else "pipelined"):
        raise InputError(f"loop: on several devices, {env.name} needs the {needed} loop.")
    devices = DeviceMesh(count)
    if isinstance(env.core, HostEnv):
        env.core.rows = devices.own_rows(env.num_envs)
    return devices


def check_agent(agent: Agent, env: Env, devices: int) -> None:
    """Raise an `InputError` if the agent cannot train on `env` with this many devices.

    Besides `agent.check`, it refuses schedules that cannot be traced, and an action whose only
    bound excludes −1 to 1.
    """
    agent.check(env.spec, env.num_envs)
    if any(part.critic_only for part in env.spec.layout) and not agent._hides_critic_parts:
        raise InputError(
            f"critic_only: this {type(agent).__name__} cannot keep a part from its policy. The "
            "actor-critics can with built-in networks, and SAC only without a cell."
        )
    low, high = env.spec.action_bounds
    if (~env.spec.bounded & ((low >= 1) | (high <= -1))).any():
        raise InputError(
            f"An action of {env.name} has only one bound, which excludes the range −1 to 1. Such "
            "an action is not rescaled, so a new policy would always be clipped. Give it both "
            "bounds."
        )
    if isinstance(devices, int) and devices > 1 and env.num_envs % devices == 0:
        try:
            agent.check(env.spec, env.num_envs // devices)
        except InputError as error:
            raise InputError(f"On each of the {devices} devices, {error}") from error
    count = jax.ShapeDtypeStruct((), jnp.int32)
    for name, schedule in agent.schedules().items():
        try:
            jax.eval_shape(lambda count, schedule=schedule: schedule(count, count), count)
        except jax.errors.JAXTypeError as error:
            raise InputError(
                f"agent.{name}: the function is traced, so it cannot branch on the step or pass "
                "it to Python's math. Use jax.numpy, such as jnp.where in place of if."
            ) from error


def check_data(agent: Agent, env: Env, data: Dataset | None, devices: int, loop: str) -> None:
    """Raise an `InputError` if the agent lacks the data or the simulator that it learns from."""
    name = type(agent).__name__
    if agent.offline and data is None:
        raise InputError(f"data: is missing. {name} learns from a dataset, as in data=log.csv.")
    if isinstance(env, NoSimulator) and not agent.offline:
        raise InputError(f"env: is missing. {name} needs one, and bc, iql and rebrac do not.")
    if agent.offline and loop != "auto":
        raise InputError(f"loop: {name} never acts, so it has a loop of its own. Leave it out.")
    if data is not None:
        refuse_for_data(env.spec)
        if data.only_for_cloning and agent.learns_from_rewards:
            raise InputError(
                f"{data.name} has no reward, which {name} needs. Name it, as in "
                "read_data(path, reward=NAME), or train BC, which needs none."
            )
        if devices > 1:
            raise InputError("devices: a run with data trains on one device.")
        env.check_spec(data.spec)
        check_fits(2 * size_in_bytes(data), "Train on a part of it.", "The data")


def refuse_for_data(spec: Spec) -> None:
    """Raise an `InputError` for a task of which no dataset can be read or recorded."""
    if spec.players or spec.action_parts:
        what = "several agents" if spec.players else "Dict or Tuple actions"
        raise InputError(f"Datasets are not supported for a task with {what}.")


def check_not_donated(state: LoopState) -> None:
    if _donated(state.replay):
        raise InputError(
            "This state has been stepped already, which updated its replay buffer in place. "
            "Go on from the state that step returned: state, metrics = trainer.step(state). To "
            "keep one, step a copy: state.replace(replay=jax.tree.map(jnp.copy, state.replay))."
        )


def is_intact(replay: PyTree) -> bool:
    """Return whether a replay buffer exists, has not been donated, and is finite."""
    return replay is not None and not _donated(replay) and bool(_finite(replay))


def check_faults(state: LoopState, env_name: str) -> None:
    """Raise a `RunError` for the earliest fault that the loop state has recorded, if any."""
    steps = np.asarray(state.faults).reshape(-1, len(FAULTS)).min(axis=0)
    if (step := steps.min()) == NEVER:
        return
    what = FAULTS[steps.argmin()]
    if what == "overflow":
        raise RunError(f"The step counter overflowed: a run can have {NEVER - 1:,} steps.")
    if what == "mask":
        raise RunError(masks.no_legal_action(env_name, f" at step {step:,}"))
    if what == "action":
        raise RunError(
            f"The agent took a masked action at step {step:,}. A custom act method has to choose "
            "among the legal ones, as with purerl.masks.rule_out."
        )
    if what != "parameter":
        raise NotFiniteError(f"{env_name} gave a NaN or infinite {what} at step {step:,}.")
    advice = "Try a lower agent.learning_rate, or set agent.max_grad_norm."
    for name, values in (
        ("observations", state.actor.timestep.obs),
        ("rewards", state.actor.rewards),
    ):
        if _HUGE < (largest := float(jnp.abs(values).max())) < np.inf:
            advice = f"The {name} of {env_name} reach {largest:.3g}. Scale them to about 1."
    raise NotFiniteError(f"A parameter became NaN or infinite at step {step:,}. {advice}")


def _donated(replay: PyTree) -> bool:
    leaves = (leaf for leaf in jax.tree.leaves(replay) if not isinstance(leaf, jax.core.Tracer))
    return any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves)


@jax.jit
def _finite(tree: PyTree) -> jax.Array:
    floats = (leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating))
    return jnp.array([True, *(jnp.isfinite(leaf).all() for leaf in floats)]).all()


_NETWORK = ("widths", "atoms", "memory_size", "workers")
_ROUND = (*_NETWORK, "rollout_length", "n_step", "batch_size", "max_batch_size", "epochs")
_USUAL = {"widths": 256, "max_batch_size": 64, "batch_size": 64}  # where a default is None
_USUAL_ENVS = 8


def size_in_bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def rollout_setting(agent: Agent) -> str:
    """Return the name of the agent's setting that determines its rollout length."""
    names = {field.name for field in dataclasses.fields(agent)}
    return "n_step" if "n_step" in names and "rollout_length" not in names else "rollout_length"


def check_state(agent: Agent, state: LoopState, sharing: int) -> None:
    """Raise unless the train state and a `1 / sharing` share of the replay buffer fit in memory."""
    check_fits(size_in_bytes(state.replay) // sharing)
    advice = f"Lower {_most_oversized(agent, _NETWORK)[0]}."
    check_fits(size_in_bytes(state.train), advice, "The train state")


def with_timestep(state: LoopState, env: Env) -> LoopState:
    """Return the abstract `state` with the shapes of `env`'s time step filled in."""

    def rows(dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct((env.num_envs, *shape), dtype)

    obs, number = rows(env.spec.obs_dtype, *env.spec.obs_shape), rows(jnp.float32)
    info = {key: rows(jnp.float32, *entry.shape) for key, entry in env.info.items()}
    timestep = TimeStep(obs, number, number, rows(bool), info)
    return state.replace(actor=state.actor._replace(timestep=timestep))


def check_round(agent: Agent, state: LoopState, num_envs: int, devices: int) -> None:
    """Raise an `InputError` if a round of training would not fit in the device's memory.

    The estimate counts the rollout and batch. A large round on one device is compiled to measure
    it.
    """
    row = size_in_bytes(state.actor.timestep) // num_envs
    batch = _size(getattr(agent, "max_batch_size", 0)) or _size(getattr(agent, "batch_size", 0))
    # Joining a rollout holds it twice, and a sampled batch has two observations in each row.
    count = max((agent.rollout_length + 1) * num_envs, 0 if state.replay is None else batch)
    needed, (setting, ratio) = 2 * row * count, _most_oversized(agent, _ROUND, num_envs)
    what, advice = "A round of training", f"Lower {setting}."
    check_fits(needed // devices, advice, what)
    if devices == 1 and (ratio > 200 or needed > _free() / 20):
        rollout = rollout_shapes(agent, state)
        arguments = agent, state.train, state.replay, rollout, state.actor.key, state.faults
        program = learn_program.jitted().lower(*arguments).compile()
        working = getattr(program.memory_analysis(), "temp_size_in_bytes", 0)
        # Collecting holds further copies of the rollout, and only the replay is updated in place.
        held = 3 * size_in_bytes(rollout) + 2 * size_in_bytes(state) - size_in_bytes(state.replay)
        check_fits(working + held, advice, what)


def check_environments(env: Env, setting: str) -> None:
    """Raise an `InputError`, which says to lower `setting`, if `env` would not fit in memory."""
    obs = math.prod(env.spec.obs_shape) * jnp.dtype(env.spec.obs_dtype).itemsize
    needed = env.num_envs * (4 * obs + (200 if env.pure else 5_000))
    check_fits(needed, f"Lower {setting}.", f"A batch of {env.num_envs:,} environments")


def check_fits(
    needed: int, advice: str = "Lower agent.capacity.", what: str = "The replay buffer"
) -> None:
    """Raise an `InputError` if `needed` bytes exceed the free memory of the device in use."""
    if needed > (free := _free()):
        raise InputError(
            f"{what} needs {needed / 1e9:,.1f} GB, but the {current_device().platform.upper()} "
            f"has {free / 1e9:,.1f} GB free. {advice}"
        )


def _free() -> int:
    device = current_device()
    stats = device.memory_stats() or {}
    if device.platform != "cpu" and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    return free_memory()


def _most_oversized(agent: Agent, names: tuple[str, ...], num_envs: int = 0) -> tuple[str, float]:
    """Return the setting that exceeds its usual size by the largest factor, and that factor.

    The candidates are the agent's `names` and `num_envs`. The default is `("agent.widths", 1.0)`.
    """
    ratios = {"agent.widths": 1.0, "num_envs": num_envs / _USUAL_ENVS}
    for field in dataclasses.fields(agent):
        if field.name in names:
            usual = _size(field.default) or _USUAL.get(field.name, 1)
            ratios[f"agent.{field.name}"] = _size(getattr(agent, field.name)) / max(usual, 8)
    return max(ratios.items(), key=lambda item: item[1])


def _size(value: Any) -> int:
    """Return a number, or the largest value of a tuple or schedule, or 0 for anything else."""
    values = value.extremes() if isinstance(value, Schedule) else value
    values = values if isinstance(values, tuple) else (values,)
    return int(max((each for each in values if isinstance(each, int | float)), default=0))
