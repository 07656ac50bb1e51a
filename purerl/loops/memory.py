"""Refuse what cannot fit, before anything is allocated, by the name of the setting at fault."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from purerl.agents.base import Agent
from purerl.envs.base import Env
from purerl.errors import InputError
from purerl.hardware import free_memory
from purerl.loops.state import LoopState, learn_program, rollout_shapes
from purerl.programs import current_device
from purerl.schedules import Schedule
from purerl.types import PyTree, TimeStep

_NETWORK = ("widths", "atoms", "memory_size", "workers")
_ROUND = (*_NETWORK, "rollout_length", "n_step", "batch_size", "max_batch_size", "epochs")
_USUAL = {"widths": 256, "max_batch_size": 64, "batch_size": 64}  # where a default is None
_USUAL_ENVS = 8


def size_in_bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def rollout_setting(agent: Agent) -> str:
    """The name of the setting that is the length of its rollouts."""
    names = {field.name for field in dataclasses.fields(agent)}
    return "n_step" if "n_step" in names and "rollout_length" not in names else "rollout_length"


def check_state(agent: Agent, state: LoopState, sharing: int) -> None:
    """Of the shapes of a fresh `state`, whose replay so many devices or hosts share."""
    check_fits(size_in_bytes(state.replay) // sharing)
    advice = f"Lower {_most_unusual(agent, _NETWORK)[0]}."
    check_fits(size_in_bytes(state.train), advice, "The train state")


def with_timestep(state: LoopState, env: Env) -> LoopState:
    """The shapes of a fresh `state`, with those of the time step that a reset would give it."""

    def rows(dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct((env.num_envs, *shape), dtype)

    obs, number = rows(env.spec.obs_dtype, *env.spec.obs_shape), rows(jnp.float32)
    info = {key: rows(jnp.float32, *entry.shape) for key, entry in env.info.items()}
    timestep = TimeStep(obs, number, number, rows(bool), info)
    return state.replace(actor=state.actor._replace(timestep=timestep))


def check_round(agent: Agent, state: LoopState, num_envs: int, devices: int) -> None:
    """A round's working memory. Only where it may be large is the compiler asked for it."""
    row = size_in_bytes(state.actor.timestep) // num_envs
    batch = _size(getattr(agent, "max_batch_size", 0)) or _size(getattr(agent, "batch_size", 0))
    # A rollout is there twice as it is joined, and a replay's batch has two observations a row.
    count = max((agent.rollout_length + 1) * num_envs, 0 if state.replay is None else batch)
    needed, (setting, ratio) = 2 * row * count, _most_unusual(agent, _ROUND, num_envs)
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
    """Refuse so many environments that not even their observations and their state would fit."""
    obs = math.prod(env.spec.obs_shape) * jnp.dtype(env.spec.obs_dtype).itemsize
    needed = env.num_envs * (4 * obs + (200 if env.pure else 5_000))
    check_fits(needed, f"Lower {setting}.", f"A batch of {env.num_envs:,} environments")


def check_fits(
    needed: int, advice: str = "Lower agent.capacity.", what: str = "The replay"
) -> None:
    """Compare so many bytes with what is free on the device in use."""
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


def _most_unusual(agent: Agent, names: tuple[str, ...], num_envs: int = 0) -> tuple[str, float]:
    """The size that is the most times its default, and how many times."""
    ratios = {"agent.widths": 1.0, "num_envs": num_envs / _USUAL_ENVS}
    for field in dataclasses.fields(agent):
        if field.name in names:
            usual = _size(field.default) or _USUAL.get(field.name, 1)
            ratios[f"agent.{field.name}"] = _size(getattr(agent, field.name)) / max(usual, 8)
    return max(ratios.items(), key=lambda item: item[1])


def _size(value: Any) -> int:
    """Of a number, the largest of a list or of a schedule, and otherwise 0."""
    values = value.extremes() if isinstance(value, Schedule) else value
    values = values if isinstance(values, tuple) else (values,)
    return int(max((each for each in values if isinstance(each, int | float)), default=0))
