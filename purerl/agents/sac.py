"""Soft actor-critic with a learnt temperature (Haarnoja et al., 2018, arXiv 1812.05905)."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purerl import masks
from purerl.agents import soft_choices
from purerl.agents.base import Mode
from purerl.agents.continuous import ActionCriticAgent, squared_critic_loss
from purerl.agents.defaults import TaskDefaults
from purerl.agents.memory import RememberingAgent
from purerl.agents.off_policy import OffPolicyState
from purerl.agents.state import TrainState
from purerl.errors import InputError
from purerl.jax_utils import masked_mean, pick
from purerl.networks import PolicyHead, SoftActorCritic
from purerl.networks.heads import HybridActorCritic
from purerl.schedules import Linear, Scheduled
from purerl.settings import Fraction, Positive, Real, Static
from purerl.types import Array, Batch, Metrics, PyTree, Spec

_FOR_VECTORS = {
    "steps": 100_000,
    "num_envs": 8,
    "agent": {
        "learning_rate": Linear(2e-3, 3e-4, over=1, unit="run"),
        "rollout_length": 2,
        "widths": (128, 128),
        "normalize_obs": True,
        "warmup": 4_000,
        "warmup_span": 64,
        "batch_size": 128,
        "updates_per_step": 1,
        "tau": 0.01,
        "initial_temperature": 0.2,
    },
}


class SAC(ActionCriticAgent, RememberingAgent):
    """Soft actor-critic: twin critics and a squashed Gaussian, for bounded actions of any kind.

    It also has every setting of `Agent`, `OffPolicyAgent`, `ActionCriticAgent` and
    `RememberingAgent`. A `network` of your own has the methods of `SoftActorCritic`.

    Attributes:
        initial_temperature: The initial weight of the entropy bonus.
        target_entropy: The entropy that the temperature is tuned to reach, in nats, for actions in
            [−1, 1]. By default −1 for each component.
        choice_entropy: The entropy that discrete components are tuned to reach, as a share of that
            of uniformly random legal choices.
        mean_limit: The Gaussian's mean is clipped to ± this before the tanh.

    Examples:
        >>> agent, spec = purerl.SAC(widths=[8]), purerl.envs.make("Pendulum-v1").spec
        >>> state = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
        >>> jax.eval_shape(agent.act, state, np.zeros((5, 3)), jax.random.key(1))[0].shape
        (5, 1)
    """

    _fixed_at_start: ClassVar[tuple[str, ...]] = ("capacity", "prioritized", "initial_temperature")
    _takes_choices: ClassVar[bool] = True

    initial_temperature: Positive = 1.0
    target_entropy: Real | None = None
    choice_entropy: Scheduled[Fraction] = 0.3
    mean_limit: Static[Positive | None] = None

    task_defaults: ClassVar[TaskDefaults] = {
        "vector": _FOR_VECTORS,
        "continuous": _FOR_VECTORS,
        "pixels": {
            "steps": 500_000,
            "num_envs": 8,
            "agent": {
                "warmup": 5_000,
                "batch_size": 128,
                "updates_per_step": 0.25,
                "n_step": 3,
                "initial_temperature": 0.1,
            },
            "eval": {"final_episodes": 30},
        },
    }

    def check(self, spec: Spec, num_envs: int) -> None:
        """Raise an `InputError` for unbounded actions, or choices that the critics cannot list."""
        super().check(spec, num_envs)
        if (count := math.prod(spec.choices)) > (most := soft_choices.MOST_COMBINATIONS):
            raise InputError(
                f"SAC values each combination of the discrete choices, up to {most:,}, but there "
                f"are {count:,}. PPO takes any number."
            )
        if spec.choices and (self.network or self.critic_networks or self.policy_delay > 1):
            names = "network, critic_networks and policy_delay"
            raise InputError(f"SAC's {names} are for continuous actions only.")

    def make_network(self, spec: Spec) -> Any:
        """Build the `SoftActorCritic` or its form for discrete parts, or return your `network`."""
        if self.network is not None:
            return self.network
        kind = HybridActorCritic if spec.choices else SoftActorCritic
        critics = self._critics(spec, math.prod(spec.choices) if spec.choices else None)
        return kind(self._policy_torso(spec), self._head(spec), critics)

    def init(self, key: Array, spec: Spec) -> OffPolicyState:
        """Return a new train state, with networks, their target copies and the temperature."""
        # With discrete components there are two: theirs, and that of the continuous ones.
        temperature = jnp.full((2,) if spec.choices else (), self.initial_temperature, jnp.float32)
        seen = self._features_spec(spec)
        state = self._fresh_state(key, seen, log_temperature=jnp.log(temperature))
        return self._with_encoder(state, key, spec)

    def policy(self, params: PyTree, spec: Spec, obs: Array) -> Any:
        """Return the distribution over flat, legal actions for raw observations `[B, ...]`."""
        policy = super().policy(params, spec, obs)
        if not spec.unmasked:
            return policy
        return policy._replace(logits=masks.rule_out(spec, obs, policy.logits))

    def q(self, params: PyTree, spec: Spec, obs: Array, action: Array) -> Array:
        """Return each critic's values `[critics, B]` of observations and actions `[B, ...]`."""
        if not spec.choices:
            return super().q(params, spec, obs, action)
        action = action.reshape(len(obs), -1).astype(jnp.float32)
        each = super().q(params, spec, obs, action[:, len(spec.choices) :])
        return pick(each, jnp.broadcast_to(soft_choices.combination(spec, action), each.shape[:2]))

    def values(self, state: TrainState, obs: Array, memory: PyTree = None) -> Array:
        """Return the greedy action's soft value `[B]`: the critics' minimum (in TQC, mean)."""
        state, obs, _ = self._recall(state, obs, memory)
        action = self.policy(state.params, state.spec, obs).mode()
        return self._combine_critics(self.q(state.params, state.spec, obs, action))

    def act(
        self, state: TrainState, obs: Array, key: Array, memory: PyTree = None, mode: Mode = "train"
    ) -> tuple[Array, PyTree, PyTree]:
        """Return actions `[B, ...]`, sampled in training and else deterministic.

        Continuous components lie in [−1, 1]. During the warm-up, training actions are uniformly
        random. It also returns any new recurrent state, and no extras.
        """
        state, obs, memory = self._recall(state, obs, memory)
        spec, policy = state.spec, self.policy(state.params, state.spec, obs)
        action = policy.mode()
        if mode == "train" and spec.choices:
            is_uniform = self.warming_up(state) & (policy.logits > -jnp.inf)
            policy = policy._replace(logits=jnp.where(is_uniform, 0, policy.logits))
            chosen, amounts = jnp.split(policy.sample(key), [len(spec.choices)], axis=-1)
            amounts = self._after_warmup(state, amounts, key) if spec.mixed else amounts
            action = jnp.concatenate([chosen, amounts], axis=-1)
        elif mode == "train":
            action = self._after_warmup(state, policy.sample(key), key)
        return action.reshape(len(obs), *spec.action_shape).astype(spec.action_dtype), memory, None

    def loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, targets: Any
    ) -> tuple[Array, Metrics]:
        """Return the summed critic, actor and temperature losses on `batch [N, ...]`, and metrics.

        Each loss sends gradients only to its own parameters. The actor's loss counts once in
        `policy_delay` updates.
        """
        if state.spec.choices:
            return soft_choices.loss(self, params, state, batch)
        spec, fixed, keys = state.spec, jax.lax.stop_gradient(params), state.noise_key()
        temperature, (key, next_key) = jnp.exp(fixed["log_temperature"]), jax.random.split(keys)

        action, log_prob = self.policy(fixed, spec, batch.next_obs).sample_with_log_prob(next_key)
        value_loss, error = self.critic_loss(params, state, batch, action, -temperature * log_prob)

        obs = jax.lax.stop_gradient(batch.obs)  # only the critics train a recurrent encoder
        policy = self.policy(params, spec, obs)
        action, log_prob = policy.sample_with_log_prob(key)

        def actor_loss() -> Array:
            q = self._combine_critics(self.q(fixed, spec, obs, action))
            return masked_mean(temperature * log_prob - q, batch.valid)

        policy_loss = self._delayed_loss(state, actor_loss)
        entropy = -masked_mean(jax.lax.stop_gradient(log_prob), batch.valid)
        wanted = (
            -math.prod(spec.action_shape) if self.target_entropy is None else self.target_entropy
        )
        parts = {"td_error": error, "value_loss": value_loss, "entropy": entropy}
        return self._total_loss(params, batch, policy, policy_loss, wanted, parts)

    def _total_loss(
        self, params: PyTree, batch: Batch, policy: Any, loss: Array, wanted: Any, parts: Metrics
    ) -> tuple[Array, Metrics]:
        """Add the actor's `loss` and the temperature's to the critics'; return that and metrics.

        `parts` has `td_error`, `value_loss` and `policy`'s `entropy`, whose target is `wanted`.
        """
        log_temperature = params["log_temperature"]
        return parts["value_loss"] + loss + log_temperature * (parts["entropy"] - wanted), parts | {
            "policy_loss": self.policy_delay * loss,  # offsets the zeros of skipped updates
            "temperature": jnp.exp(jax.lax.stop_gradient(log_temperature)),
            "std": masked_mean(jnp.exp(policy.log_std).mean(axis=-1), batch.valid),
        }

    def critic_loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, next_action: Array, bonus: Array
    ) -> tuple[Array, Array]:
        """Return the critics' loss, and each row's absolute TD error `[N]`, averaged over critics.

        The loss is half the squared TD error, summed over critics, as a weighted mean over valid
        rows. It bootstraps from the target critics' minimum at `next_action`, plus the entropy
        `bonus [N]`.
        """
        next_q = self.q(state.target_params, state.spec, batch.next_obs, next_action).min(axis=0)
        q = self.q(params, state.spec, batch.obs, batch.action)
        return squared_critic_loss(q, batch, next_q + bonus)

    def _head(self, spec: Spec) -> PolicyHead:
        return PolicyHead(spec, "state", mean_limit=self.mean_limit)

    def _unused(self, spec: Spec) -> dict[str, str]:
        unused = super()._unused(spec)
        if spec.choices:
            unused["critic_loss"] = "the actions have discrete parts"
        else:
            unused["choice_entropy"] = "the actions are continuous"
        if spec.discrete:
            names = "target_entropy", "mean_limit", "warmup_span"
            unused |= dict.fromkeys(names, "the actions are discrete")
        return unused if self.network is None else unused | {"mean_limit": unused["torso"]}

    @property
    def _delays(self) -> dict[str, int]:
        return super()._delays | ({"memory": 1} if self.cell else {})

    def _combine_critics(self, q: Array) -> Array:
        """Return the minimum `[B]` of critics' values `[critics, B]`, which the actor maximises."""
        return q.min(axis=0)
