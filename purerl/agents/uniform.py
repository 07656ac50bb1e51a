"""The policy that knows nothing, to show an environment with."""

import jax
import jax.numpy as jnp
import numpy as np

from purerl import masks
from purerl.agents.base import Agent, Mode
from purerl.agents.state import TrainState
from purerl.types import Array, PyTree, Spec


class Uniform(Agent):
    """Takes every action with equal chance."""

    abstract = True

    def state_for(self, spec: Spec) -> TrainState:
        zero = jnp.zeros((), jnp.int32)
        counters: PyTree = {"steps": zero, "episodes": zero, "updates": zero}
        return TrainState(params=None, opt_state=None, spec=spec, axis=None, **counters)

    def act(
        self, state: TrainState, obs: Array, key: Array, memory: PyTree = None, mode: Mode = "train"
    ) -> tuple[Array, PyTree, PyTree]:
        spec = state.spec
        shape = (len(obs), *spec.action_shape)
        if not spec.discrete:
            return jax.random.uniform(key, shape, minval=-1, maxval=1), memory, None
        if (legal := masks.split(spec, obs)[1]) is not None:
            logits = jnp.where(masks.by_component(spec, legal), 0.0, -jnp.inf)
            return jax.random.categorical(key, logits).reshape(shape), memory, None
        choices = np.reshape(spec.choices, spec.action_shape)
        return jax.random.randint(key, shape, 0, choices), memory, None
