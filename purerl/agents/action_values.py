"""What agents that act on action values share: their network and ε-greedy choice."""

from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from purerl import masks
from purerl.agents.base import Agent, Mode, TrainState
from purerl.agents.exploration import lasting_keys
from purerl.control import masked_mean
from purerl.distributions import epsilon_greedy
from purerl.errors import InputError
from purerl.networks import QNetwork, modes
from purerl.schedules import Linear, Scheduled
from purerl.settings import Count, Fraction, Static
from purerl.types import Array, Metrics, PyTree, Spec


class ActionValueAgent(Agent):
    """For one discrete choice at each step.

    A `network` of your own maps raw observations `[B, ...]` to action values `[B, A]`.

    Attributes:
        epsilon: The chance of a random action in training. During a random warm-up it is 1.
        eval_epsilon: The same in evaluation; 0.05 in Nature's DQN.
        noise_span: The most steps for which training keeps to one random choice.
        normalize_obs: Whether the torso standardises observations by their running moments.
    """

    abstract = True

    epsilon: Scheduled[Fraction] = Linear(1.0, 0.05, over=10_000)
    eval_epsilon: Fraction = 0.0
    noise_span: Static[Count] = 1
    normalize_obs: bool = False

    def check(self, spec: Spec, num_envs: int) -> None:
        """Refuse any actions but one discrete choice."""
        if not spec.discrete or spec.action_shape:
            kind = "several discrete choices" if spec.discrete else "continuous"
            raise InputError(
                f"{type(self).__name__} needs one discrete action at each step, but this "
                f"environment's actions are {kind}, of shape {spec.action_shape}."
            )
        super().check(spec, num_envs)

    def make_network(self, spec: Spec) -> nn.Module:
        """The module from observations `[B, ...]` to action values `[B, A]`."""
        return self.network or QNetwork(self.make_torso(spec), spec.choices[0])

    def init_params(
        self, key: Array, spec: Spec, *each_action: int, inputs: tuple[Any, ...] = ()
    ) -> PyTree:
        """Fresh variables of a network that gives shape `each_action` for each action.

        It is called with one observation, and then any further `inputs`.
        """
        network = self.make_network(spec.seen)
        outputs, params = modes.init(network, key, spec.seen.blank_obs(), *inputs)
        if jnp.shape(outputs) != (wanted := (1, *spec.choices, *each_action)):
            raise InputError(
                f"The network should give values for each action, shape {wanted} for one "
                f"observation, but gave {jnp.shape(outputs)}."
            )
        return params

    def outputs(self, params: PyTree, spec: Spec, obs: Array, *more: Any) -> Array:
        """Raw observations `[B, ...]` → the network's outputs `[B, A, ...]` under `params`."""
        chex.assert_shape(obs, (None, *spec.obs_shape))
        obs, _ = masks.split(spec, obs)
        return jnp.asarray(modes.apply(self.make_network(spec.seen), params, obs, *more))

    def values(self, state: TrainState, obs: Array, memory: PyTree = None) -> Array:
        """Raw observations `[B, ...]` → action values `[B, A]`."""
        return self.outputs(state.params, state.spec, obs)

    def features(self, state: TrainState, obs: Array) -> Array:
        """Raw observations `[B, ...]` → the torso's output `[B, F]`."""
        obs, _ = masks.split(state.spec, obs)
        return modes.features(self.make_network(state.spec.seen), state.params, obs)

    def value_metrics(self, q: Array, valid: Array | None) -> Metrics:
        """What is logged of a batch's action values `[N, A]`."""
        return {"q_max": masked_mean(q.max(axis=-1), valid)}

    def explore(self, state: TrainState, obs: Array, key: Array) -> tuple[Array, PyTree]:
        """The action values `[B, A]` on which training acts, and extras for `learn`."""
        return self.values(state, obs), None

    def act(
        self, state: TrainState, obs: Array, key: Array, memory: PyTree = None, mode: Mode = "train"
    ) -> tuple[Array, PyTree, PyTree]:
        """Observations `[B, ...]` → ε-greedy actions `[B]`, the memory, and `explore`'s extras."""
        if mode == "greedy":
            values = masks.rule_out(state.spec, obs, self.values(state, obs))
            return jnp.argmax(values, axis=-1).astype(jnp.int32), memory, None
        if mode == "train":
            values, extras = self.explore(state, obs, key)
            epsilon = jnp.where(self.warming_up(state), 1.0, self.now(self.epsilon, state))
        else:
            noisy = self._evaluates_with_noise
            values = self.explore(state, obs, key)[0] if noisy else self.values(state, obs)
            extras, epsilon = None, jnp.asarray(self.eval_epsilon)
        _, legal = masks.split(state.spec, obs)
        if mode == "train" and self.noise_span > 1:
            keys = lasting_keys(state, key, len(obs), self.noise_span)
            return (
                jax.vmap(epsilon_greedy, (0, 0, None, 0))(keys, values, epsilon, legal),
                memory,
                extras,
            )
        return epsilon_greedy(key, values, epsilon, legal), memory, extras

    @property
    def _torso_normalizes(self) -> bool:
        return self.normalize_obs

    @classmethod
    def _replaced_by_modules(cls, whole: bool) -> set[str]:
        return {*super()._replaced_by_modules(whole), "normalize_obs"}

    @property
    def _evaluates_with_noise(self) -> bool:
        return False

    def _unused(self, spec: Spec) -> dict[str, str]:
        unused = super()._unused(spec)
        return unused | ({"normalize_obs": unused["widths"]} if "widths" in unused else {})
