"""An agent's vital signs, taken on the same held-out states throughout a run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purerl import masks
from purerl.agents.base import Agent, TrainState
from purerl.envs.base import Env
from purerl.envs.spaces import random_actions
from purerl.loops.kept import Kept
from purerl.loops.state import LoopState
from purerl.types import Array, Metrics, PyTree, TimeStep

_STATES = 64
_LEAST_STEPS = 32


def random_answer(env: Env, timestep: TimeStep, random: np.random.Generator) -> Any:
    """Legal actions `[B, ...]`."""
    _, legal = masks.split(env.spec, np.asarray(timestep.obs))
    return random_actions(env.spec, env.num_envs, random, legal)


def held_out_states(env: Env, key: Array) -> np.ndarray:
    """Observations `[64, ...]` from random play, as Mnih et al. (2015) track values on."""
    random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    state, timestep = env.reset(key)
    seen = []
    for _ in range(max(_LEAST_STEPS, -(-_STATES // env.num_envs))):
        state, timestep = env.step(state, random_answer(env, timestep, random))
        seen.append(np.array(timestep.obs))
    return random.permutation(np.concatenate(seen))[:_STATES]


def vital_signs(agent: Agent, state: LoopState, held_out: Array) -> dict[str, float]:
    """On the held-out states together with those that the environments are in now."""
    actor = state.actor
    signs = _signs(agent, state.train, state.replay, held_out, actor.timestep.obs, actor.rewards)
    return {name: value.item() for name, value in jax.device_get(signs).items()}


@Kept
def _signs(
    agent: Agent, train: TrainState, replay: PyTree, held_out: Array, now: Array, rewards: Array
) -> Metrics:
    signs = agent.vitals(train, replay, jnp.concatenate([held_out, now[:_STATES]]))
    return signs | {"reward_min": rewards[0], "reward_max": rewards[1]}
