"""What actor-critic agents share: acting, advantages, normalisers, and all but the policy loss."""

import math
from typing import Annotated, Any, Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic

from purerl import losses
from purerl.agents.base import Agent, Mode, TrainState
from purerl.control import flatten_time, masked_mean
from purerl.distributions import Categorical, Distribution, Gaussian, MultiCategorical
from purerl.errors import InputError
from purerl.networks import ActorCritic, PolicyHead
from purerl.networks.initializers import orthogonal
from purerl.normalizers import LIMIT, Moments, standardize
from purerl.returns import gae
from purerl.schedules import Scheduled
from purerl.settings import Fraction, NonNegative, Positive, Static
from purerl.types import Array, Metrics, PolicyBatch, PyTree, Rollout, Spec

Response = tuple[Distribution, Array, PyTree]


class OnPolicyState(TrainState, kw_only=True):
    """A train state with normalisers, each None where it is turned off.

    Attributes:
        obs_moments: Of the observations acted on.
        return_moments: Of the discounted sum of an episode's rewards so far.
    """

    obs_moments: Moments | None
    return_moments: Moments | None


class OnPolicyAgent(Agent):
    """The base of actor-critic agents. A subclass gives `policy_loss` and `improve`.

    A `network` of your own maps observations `[B, ...]` to one of `purerl.distributions` and to
    state values `[B]`.

    Attributes:
        lam: λ of generalised advantage estimation; 1 gives returns to the rollout's end.
        shared_torso: Whether policy and value share a torso; by default, for images.
        std: Whether a Gaussian's std is a free `"parameter"` or depends on the `"state"`.
        initial_std: Where that std starts, for actions in [−1, 1].
        bound_weight: The weight of a penalty on a Gaussian's mean beyond the actions' bounds.
            Far out there every sample is clipped to one action, and no gradient leads back.
        normalize_obs: Standardise observations by their running moments.
        normalize_rewards: Divide rewards by the running std of the discounted return.
        normalize_advantages: Standardise the advantages of each batch.
        eval_policy: Whether evaluation takes the `"greedy"` action or a `"sampled"` one.
    """

    abstract = True

    max_grad_norm: Positive | None = 0.5
    lam: Fraction = 1.0
    value_weight: NonNegative = 0.5
    entropy_weight: Scheduled[NonNegative] = 0.0
    shared_torso: bool | None = None
    std: Literal["parameter", "state"] = "parameter"
    initial_std: Static[Annotated[Positive, pydantic.Field(ge=0.01, le=5)]] = 1.0
    bound_weight: NonNegative = 0.0
    normalize_obs: bool = False
    normalize_rewards: bool = False
    normalize_advantages: bool = False
    eval_policy: Literal["greedy", "sampled"] = "greedy"

    def policy_loss(
        self, state: OnPolicyState, batch: PolicyBatch, log_prob: Array
    ) -> tuple[Array, Metrics]:
        """The scalar loss of the batch's actions, whose log-probabilities are now `log_prob`."""
        raise NotImplementedError

    def value_loss(self, state: OnPolicyState, batch: PolicyBatch, value: Array) -> Array:
        return losses.value_loss(value, batch.target, valid=batch.valid)

    def improve(self, state: Any, batch: PolicyBatch, key: Array) -> tuple[Any, Metrics]:
        """All the updates for one rollout's batch, and the means of their metrics."""
        raise NotImplementedError

    def torso_count(self, spec: Spec) -> int:
        return 1 if (spec.has_images if self.shared_torso is None else self.shared_torso) else 2

    def make_parts(self, spec: Spec) -> tuple[tuple[nn.Module, ...], nn.Module]:
        """The policy's torso, the value's unless that is the same, and the policy's head."""
        start = orthogonal(math.sqrt(2))
        torsos = tuple(self.make_torso(spec, start, "tanh") for _ in range(self.torso_count(spec)))
        return torsos, PolicyHead(spec, self.std, self.initial_std)

    def make_network(self, spec: Spec) -> nn.Module:
        (torso, *value_torso), head = self.make_parts(spec)
        return self.network or ActorCritic(torso, head, *value_torso)

    def init(self, key: Array, spec: Spec) -> OnPolicyState:
        obs, memory = spec.blank_obs(), self.init_memory(spec, 1)
        inputs = (obs,) if memory is None else (obs, memory, None)
        outputs, params = self.make_network(spec).init_with_output(key, *inputs)
        _check_outputs(outputs if memory is None else outputs[:-1], spec)
        return self.new_state(
            OnPolicyState,
            params,
            spec,
            obs_moments=Moments.create(spec.obs_shape) if self.normalize_obs else None,
            return_moments=Moments.create() if self.normalize_rewards else None,
        )

    def init_replay(self, state: OnPolicyState, num_envs: int) -> Array | None:
        """There is no replay, only each environment's discounted sum of rewards so far."""
        return jnp.zeros(num_envs) if self.normalize_rewards else None

    def end_episodes(self, replay: Array | None) -> Array | None:
        return jax.tree.map(jnp.zeros_like, replay)

    def policy(
        self, state: OnPolicyState, obs: Array, memory: PyTree = None, valid: Array | None = None
    ) -> tuple[Distribution, Array]:
        """Raw observations `[N, ...]` → the distribution over flat actions, and values `[N]`.

        `memory` and `valid` are those of a `PolicyBatch`.
        """
        return self._respond(state, obs, memory, valid)[:2]

    def values(self, state: OnPolicyState, obs: Array, memory: PyTree = None) -> Array:
        """State values `[B]`, in the units of the rewards even where those are normalised."""
        value = self.policy(state, obs, memory)[1]
        return value if state.return_moments is None else value * _reward_unit(state.return_moments)

    def act(
        self, state: Any, obs: Array, key: Array, memory: PyTree = None, mode: Mode = "train"
    ) -> tuple[Array, PyTree, PyTree]:
        respond = self.behavior if mode == "train" else self._respond
        policy, value, memory = respond(state, obs, memory)
        sampled = mode == "train" or (mode == "eval" and self.eval_policy == "sampled")
        action = policy.sample(key) if sampled else policy.mode()
        extras = {"log_prob": policy.log_prob(action), "value": value}
        return action.reshape(len(obs), *state.spec.action_shape), memory, extras

    def behavior(self, state: Any, obs: Array, memory: PyTree = None) -> Response:
        """The `policy` that collects rollouts, and its new memory, for each environment."""
        return self._respond(state, obs, memory)

    def batch(self, state: OnPolicyState, rollout: Rollout) -> PolicyBatch:
        """A rollout's advantages and targets, as `[T * B, ...]` rows in order of time."""
        steps, moments = rollout.transitions(), state.return_moments
        # The reset step acts on an episode's final observation, so its value is here too.
        value = steps.extras["value"]
        next_value = jnp.concatenate([value[1:], self._final_value(state, rollout)[None]])
        reward = (
            steps.reward
            if moments is None
            else jnp.clip(steps.reward / _reward_unit(moments), -LIMIT, LIMIT)
        )
        advantage = gae(
            reward, self.gamma * steps.discount, value, next_value, steps.last, self.lam
        )
        log_prob, target = steps.extras["log_prob"], advantage + value
        rows = PolicyBatch(steps.obs, steps.action, log_prob, value, advantage, target, steps.valid)
        rows = rows._replace(proximal_log_prob=steps.extras.get("proximal_log_prob"))
        return flatten_time(rows)._replace(memory=rollout.memory)

    def loss(self, params: PyTree, state: Any, batch: PolicyBatch) -> tuple[Array, Metrics]:
        """The scalar loss of policy, value and entropy together, and its metrics."""
        chex.assert_shape(batch.action, (len(batch.obs), *state.spec.action_shape))
        policy, value = self.policy(
            state.replace(params=params), batch.obs, batch.memory, batch.valid
        )
        if self.normalize_advantages:
            batch = batch._replace(advantage=standardize(batch.advantage, batch.valid, state.axis))
        log_prob = policy.log_prob(batch.action.reshape(policy.mode().shape))
        policy_loss, metrics = self.policy_loss(state, batch, log_prob)
        value_loss = self.value_loss(state, batch, value)
        entropy_loss = losses.entropy_loss(policy.entropy(), batch.valid)
        loss = policy_loss + self.value_weight * value_loss
        loss += self.now(self.entropy_weight, state) * entropy_loss
        if isinstance(policy, Gaussian):
            excess = jnp.maximum(jnp.abs(policy.mean) - 1, 0) * state.spec.bounded.reshape(-1)
            loss += self.bound_weight * masked_mean(jnp.square(excess).sum(axis=-1), batch.valid)
            metrics["std"] = masked_mean(jnp.exp(policy.log_std).mean(axis=-1), batch.valid)
        parts = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": -entropy_loss}
        return loss, parts | metrics

    def learn(
        self, state: OnPolicyState, replay: Array | None, rollout: Rollout, key: Array
    ) -> tuple[OnPolicyState, Array | None, Metrics]:
        if state.return_moments is not None:
            replay, returns = jax.lax.scan(self._add_reward, replay, rollout.transitions())
            valid = flatten_time(rollout.transitions().valid)
            moments = state.return_moments.update(flatten_time(returns), valid, state.axis)
            state = state.replace(return_moments=moments)
        batch = self.batch(state, rollout)
        state, metrics = self.improve(state, batch, key)
        # Only now, so that the updates saw observations exactly as the acting policy did.
        if state.obs_moments is not None:
            moments = state.obs_moments.update(batch.obs, batch.valid, state.axis)
            state = state.replace(obs_moments=moments)
        errors, targets = (Moments.of(x, batch.valid).var for x in (batch.advantage, batch.target))
        explained = jnp.where(targets > 0, 1 - errors / targets, 0)
        return state, replay, {**metrics, "explained_variance": explained}

    def _add_reward(self, returns: Any, step: Any) -> tuple[Array, Array]:
        returns = jnp.where(step.valid, self.gamma * returns + step.reward, 0)
        return returns, returns

    def _respond(
        self, state: OnPolicyState, obs: Array, memory: PyTree, valid: Array | None = None
    ) -> Response:
        chex.assert_shape(obs, (None, *state.spec.obs_shape))
        obs = obs if state.obs_moments is None else state.obs_moments.normalize(obs)
        memory = self.init_memory(state.spec, len(obs)) if memory is None else memory
        apply: Any = self.make_network(state.spec).apply
        if memory is not None:
            return apply(state.params, obs, memory, valid)
        policy, value = apply(state.params, obs)
        return policy, value, None

    def _final_value(self, state: OnPolicyState, rollout: Rollout) -> Array:
        """Of the rollout's newest observations `[B]`, which no action has answered yet."""
        steps = rollout.timesteps
        if rollout.memory is None:
            return self.behavior(state, steps.obs[-1])[1]
        obs, valid = flatten_time((steps.obs, ~steps.last))
        return self.policy(state, obs, rollout.memory, valid)[1].reshape(steps.last.shape)[-1]


def _reward_unit(returns: Moments) -> Array:
    """The std of returns, but not so small beside their mean that every reward is clipped."""
    return jnp.maximum(returns.std, jnp.abs(returns.mean) / (LIMIT / 2))


def _check_outputs(outputs: Any, spec: Spec) -> None:
    """Compare a network's outputs for one observation with what the built-in head would give."""
    size = math.prod(spec.action_shape)
    wanted: Any = Gaussian((1, size), (1, size))  # type: ignore[arg-type]
    if spec.discrete:
        kind: Any = MultiCategorical if spec.action_shape else Categorical
        wanted = kind((1, *[size] * bool(spec.action_shape), max(spec.choices)))
    shapes = jax.tree.map(jnp.shape, outputs)
    fits = type(outputs) is tuple and len(outputs) == 2 and hasattr(outputs[0], "log_prob")
    # A distribution class of the user's own cannot be judged by its fields.
    if (
        not fits
        or shapes[1] != (1,)
        or (isinstance(outputs[0], Distribution) and shapes[0] != wanted)
    ):
        raise InputError(
            "The network should return a distribution and values. For one observation their "
            f"shapes should be {wanted} and (1,), but they are {shapes}."
        )
