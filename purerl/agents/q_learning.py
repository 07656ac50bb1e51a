"""The bases of the Q-learning family: action values, ε-greedy choice and noisy layers."""

from typing import Any, ClassVar

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from purerl import masks
from purerl.agents.base import Agent, Mode
from purerl.agents.contract import overrides
from purerl.agents.exploration import persistent_keys
from purerl.agents.off_policy import OffPolicyAgent
from purerl.agents.state import TrainState, with_obs_moments
from purerl.distributions import epsilon_greedy
from purerl.errors import InputError
from purerl.jax_utils import masked_mean
from purerl.networks import QNetwork, modes
from purerl.optimizers import Muon
from purerl.schedules import Linear, Scheduled
from purerl.settings import Count, Fraction, NonNegative, Static
from purerl.types import Array, Metrics, PyTree, Spec


def vector_defaults(**own: Any) -> dict[str, Any]:
    """Return DQN's and QR-DQN's task defaults without images, with an agent's `own` settings."""
    agent = {
        "gamma": 0.995,
        "learning_rate": Linear(2e-3, 5e-5, over=1, unit="run"),
        "rollout_length": 4,
        "widths": (128, 128),
        "layer_norm": True,
        "normalize_obs": True,
        "warmup": 5_000,
        "target_period": 100,
        "n_step": 3,
        "double_q": True,
        "dueling": True,
        "epsilon": Linear(1, 0.03, over=0.3, unit="run"),
        "noise_span": 64,
    }
    return {"steps": 200_000, "num_envs": 8, "agent": agent | own}


def pixel_defaults(**own: Any) -> dict[str, Any]:
    """Return the task defaults for images, which follow `atari-cpu`, with an agent's `own`."""
    agent = {
        "torso": "compact",
        "optimizer": Muon(eps=1e-5, weight_decay=0.2),
        "learning_rate": Linear(1.1e-3, 0, over=1, unit="run"),
        "capacity": 300_000,
        "warmup": 10_000,
        "batch_size": 256,
        "updates_per_step": 1 / 64,
        "target_period": 1_000,
        "n_step": Linear(10, 2, over=0.2, unit="run"),
        "epsilon": Linear(1, 0.01, over=0.1, unit="run"),
        "eval_epsilon": 1e-3,
    }
    run = {"steps": 2_500_000, "num_envs": 64, "log_every": 10_000}
    return run | {"agent": agent | own, "eval": {"final_episodes": 30}}


class ActionValueAgent(Agent):
    """The base of ε-greedy Q-learning agents, for tasks with a single discrete action.

    A `network` of your own maps raw observations `[B, ...]` to action values `[B, A]`.

    Attributes:
        epsilon: The chance of a random action in training. During a random warm-up it is 1.
        eval_epsilon: The chance of a random action in evaluation; 0.05 in Nature's DQN.
        noise_span: The most steps for which a random action is repeated in training.
        normalize_obs: Whether to standardise observations by their running moments.
    """

    abstract = True
    _builds_normalizer = True

    epsilon: Scheduled[Fraction] = Linear(1.0, 0.05, over=10_000)
    eval_epsilon: Fraction = 0.0
    noise_span: Static[Count] = 1
    normalize_obs: bool = False

    def check(self, spec: Spec, num_envs: int) -> None:
        """Raise an `InputError` unless the task has a single discrete action."""
        if not spec.discrete or spec.action_shape:
            kind = "several discrete choices" if spec.discrete else "continuous"
            kind = "mixed" if spec.mixed else kind
            raise InputError(
                f"{type(self).__name__} needs one discrete action at each step, but this "
                f"environment's actions are {kind}, of shape {spec.action_shape}."
            )
        super().check(spec, num_envs)

    def make_network(self, spec: Spec) -> nn.Module:
        """Build the `QNetwork`, which gives values `[B, A]`, or return your own `network`."""
        return self.network or QNetwork(self.make_torso(spec), spec.choices[0])

    def init_params(
        self, key: Array, spec: Spec, *each_action: int, inputs: tuple[Any, ...] = ()
    ) -> PyTree:
        """Initialise the network's variables, and check that its output is `[1, A, *each_action]`.

        The network is called with one observation, followed by any further `inputs`. With
        `normalize_obs`, fresh moments are added to the variables.
        """
        network = self._network(spec)
        outputs, params = modes.init(network, key, spec.seen.blank_obs(), *inputs)
        if jnp.shape(outputs) != (wanted := (1, *spec.choices, *each_action)):
            raise InputError(
                f"The network should give values for each action, shape {wanted} for one "
                f"observation, but gave {jnp.shape(outputs)}."
            )
        return with_obs_moments(params, spec, self.normalize_obs)

    def outputs(self, params: PyTree, spec: Spec, obs: Array, *more: Any) -> Array:
        """Apply the network with `params` to raw observations `[B, ...]`, giving `[B, A, ...]`.

        Any action mask is removed from `obs` and not applied. `more` are further network inputs.
        """
        chex.assert_shape(obs, (None, *spec.obs_shape))
        obs, _ = masks.split(spec, obs)
        return jnp.asarray(modes.apply(self._network(spec), params, obs, *more))

    def values(self, state: TrainState, obs: Array, memory: PyTree = None) -> Array:
        """Return the action values `[B, A]` of raw observations `[B, ...]`."""
        state, obs, _ = self._recall(state, obs, memory)
        return self.outputs(state.params, state.spec, obs)

    def features(self, state: TrainState, obs: Array) -> Array:
        """Return the torso's output `[B, F]` for raw observations `[B, ...]`."""
        state, obs, _ = self._recall(state, obs, None)
        obs, _ = masks.split(state.spec, obs)
        return modes.features(self._network(state.spec), state.params, obs)

    def value_metrics(self, q: Array, valid: Array | None) -> Metrics:
        """Return the metric `q_max`: the mean over valid rows of the largest of `q [N, A]`."""
        return {"q_max": masked_mean(q.max(axis=-1), valid)}

    def explore(self, state: TrainState, obs: Array, key: Array) -> tuple[Array, PyTree]:
        """Return the action values `[B, A]` to act on in training, and extras; by default None."""
        return self.values(state, obs), None

    def act(
        self, state: TrainState, obs: Array, key: Array, memory: PyTree = None, mode: Mode = "train"
    ) -> tuple[Array, PyTree, PyTree]:
        """Return ε-greedy actions `[B]`, any new recurrent state, and the extras from `explore`.

        Only legal actions are chosen. ε is `epsilon` in training (1 in the warm-up), `eval_epsilon`
        in `"eval"` and 0 in `"greedy"`. In training a random action may last up to `noise_span`
        steps.
        """
        state, obs, memory = self._recall(state, obs, memory)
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
            keys = persistent_keys(state, key, len(obs), self.noise_span)
            return (
                jax.vmap(epsilon_greedy, (0, 0, None, 0))(keys, values, epsilon, legal),
                memory,
                extras,
            )
        return epsilon_greedy(key, values, epsilon, legal), memory, extras

    @classmethod
    def _replaced_by_modules(cls, whole: bool) -> set[str]:
        return {*super()._replaced_by_modules(whole), "normalize_obs"}

    @property
    def _evaluates_with_noise(self) -> bool:
        return False


class NoisyAgent(ActionValueAgent, OffPolicyAgent):
    """The base of Rainbow and IQN. A subclass implements `init`, `loss` and `_mean_returns`.

    Attributes:
        noisy: Whether the layers after the torso have noise. Without it, explore with `epsilon`.
        initial_noise: σ₀ of the noisy layers.
        eval_noise: Whether evaluation draws that noise too, as training does.
        double_q: The online network picks the next action.
        dueling: Separate streams for the state's value and the advantages.
    """

    abstract = True
    _fixed_at_start: ClassVar[tuple[str, ...]] = ("capacity", "prioritized", "initial_noise")

    noisy: bool = False
    initial_noise: Static[NonNegative] = 0.5
    eval_noise: bool = False
    double_q: bool = False
    dueling: bool = False

    def values(self, state: TrainState, obs: Array, memory: PyTree = None) -> Array:
        """Return each action's mean return `[B, A]` for raw observations, without noise."""
        return self._mean_returns(state, obs)

    def explore(self, state: TrainState, obs: Array, key: Array) -> tuple[Array, PyTree]:
        """Return action values `[B, A]` with separate noise for each environment, and no extras."""
        key = jax.random.fold_in(key, 1)  # ε-greedy uses the original key
        noisy = self._mean_returns(state, obs, key, len(obs))
        if overrides(self, "values"):  # add the same noise to the user's values
            noisy += self.values(state, obs) - self._mean_returns(state, obs)
        return noisy, None

    def _mean_returns(self, state: TrainState, obs: Array, *noise: Array | int) -> Array:
        raise NotImplementedError

    @property
    def _evaluates_with_noise(self) -> bool:
        return self.eval_noise

    def _unused(self, spec: Spec) -> dict[str, str]:
        unused = super()._unused(spec)
        if self.network is not None:
            return unused | dict.fromkeys(("noisy", "initial_noise", "dueling"), unused["torso"])
        return unused

    def _switches(self) -> dict[str, str]:
        return super()._switches() | dict.fromkeys(("initial_noise", "eval_noise"), "noisy")
