"""The base class of on-policy actor-critics: their network, acting, advantages and loss."""

import math
from typing import Annotated, Any, Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic

from purerl import losses, masks
from purerl.agents.base import Agent, Mode
from purerl.agents.contract import overrides
from purerl.agents.state import (
    TrainState,
    seed_from,
    unless_updated,
    with_obs_moments,
)
from purerl.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    Hybrid,
    MultiCategorical,
    kl_divergence,
)
from purerl.errors import InputError
from purerl.jax_utils import flatten_time, keeping_types, masked_mean
from purerl.networks import ActorCritic, PolicyHead, modes
from purerl.networks.layers import orthogonal
from purerl.normalizers import LIMIT, Moments, standardize
from purerl.returns import gae
from purerl.schedules import Scheduled
from purerl.settings import Count, Fraction, NonNegative, Positive, Static
from purerl.types import Array, Metrics, PolicyBatch, PyTree, Rollout, Spec

PolicyOutput = tuple[Distribution, Array, PyTree]


class OnPolicyState(TrainState, kw_only=True):
    """A train state that can normalise rewards.

    Attributes:
        return_moments: The running moments of the discounted sum of an episode's rewards so far,
            or None without `normalize_rewards`.
    """

    return_moments: Moments | None


class ActorCriticAgent(Agent):
    """The base of on-policy agents. Subclasses add `rollout_length`, `policy_loss` and `improve`.

    A `network` of your own maps observations `[B, ...]` to one of `purerl.distributions` and to
    state values `[B]`.

    Attributes:
        lam: λ of generalised advantage estimation; 1 gives returns to the rollout's end.
        shared_torso: Whether policy and value share a torso; by default, for images.
        critic_widths: The dense layers of the value's own torso; by default `widths`.
        std: Whether a Gaussian's std is a free `"parameter"` or depends on the `"state"`.
        initial_std: The initial value of that std, for actions in [−1, 1].
        squash_mean: Whether a Gaussian's mean passes through tanh, and so stays within the bounds.
        bound_weight: The weight of a penalty on a Gaussian's mean beyond the actions' bounds.
            Far out there every sample is clipped to one action, and no gradient leads back.
        normalize_obs: Standardise observations by their running moments.
        normalize_rewards: Divide rewards by the running std of the discounted return.
        normalize_advantages: Standardise the advantages of each batch.
        eval_policy: Whether evaluation takes the `"greedy"` action or a `"sampled"` one.
        anchor_weight: The weight of the KL divergence from the policy that the run started with.
    """

    abstract = True
    _builds_normalizer = True

    max_grad_norm: Positive | None = 0.5
    lam: Fraction = 1.0
    value_weight: NonNegative = 0.5
    entropy_weight: Scheduled[NonNegative] = 0.0
    shared_torso: bool | None = None
    critic_widths: Static[tuple[Count, ...] | None] = None
    std: Literal["parameter", "state"] = "parameter"
    initial_std: Static[Annotated[Positive, pydantic.Field(ge=0.01, le=5)]] = 1.0
    squash_mean: bool = False
    bound_weight: NonNegative = 0.0
    normalize_obs: bool = False
    normalize_rewards: bool = False
    normalize_advantages: bool = False
    eval_policy: Literal["greedy", "sampled"] = "greedy"
    anchor_weight: Scheduled[NonNegative] | None = None

    def torso_count(self, spec: Spec) -> int:
        """Return 1 if the policy and the value function share a torso, and otherwise 2."""
        if spec.seen.for_policy is not spec.seen:
            return 2
        usual = spec.has_images and self.critic_widths is None
        return 1 if (usual if self.shared_torso is None else self.shared_torso) else 2

    def make_parts(self, spec: Spec) -> tuple[tuple[nn.Module, ...], nn.Module]:
        """Build the torsos (the policy's, then the value's unless shared) and the policy head."""
        start = orthogonal(math.sqrt(2))

        def build(seen: Spec) -> nn.Module:
            return self.make_torso(seen, start, "tanh")

        torsos = [
            self._policy_torso(spec, build),
            *map(build, [spec][: self.torso_count(spec) - 1]),
        ]
        if self.critic_widths is not None and isinstance(self.torso, str):
            torsos[1:] = [torso.clone(widths=self.critic_widths) for torso in torsos[1:]]
        return tuple(torsos), PolicyHead(spec, self.std, self.initial_std, self.squash_mean)

    def make_network(self, spec: Spec) -> nn.Module:
        """Build the `ActorCritic`, for a policy and values `[B]`, or return your own `network`."""
        if self.network is not None:
            return self.network
        (torso, *value_torso), head = self.make_parts(spec)
        return ActorCritic(torso, head, *value_torso)

    def init(self, key: Array, spec: Spec) -> OnPolicyState:
        """Return a new train state, with parameters, optimiser state, normalisers and counters.

        It raises an `InputError` if the network's outputs do not fit the spec.
        """
        obs, memory = spec.seen.blank_obs(), self.init_memory(spec, 1)
        inputs = (obs,) if memory is None else (obs, memory, None)
        outputs, params = modes.init(self._network(spec), key, *inputs)
        _check_outputs(outputs if memory is None else outputs[:-1], spec)
        return self.new_state(
            OnPolicyState,
            with_obs_moments(params, spec, self.normalize_obs),
            spec,
            seed=seed_from(key),
            state_collections=modes.state_collections(params),
            return_moments=Moments.create() if self.normalize_rewards else None,
        )

    def init_replay(self, state: OnPolicyState, num_envs: int) -> Array | None:
        """Return zeroed running returns `[B]` for `normalize_rewards`, or None if that is off."""
        return jnp.zeros(num_envs) if self.normalize_rewards else None

    def end_episodes(self, replay: Array | None) -> Array | None:
        """Return zeros in place of `replay`, the running returns `[B]` that scale rewards."""
        return jax.tree.map(jnp.zeros_like, replay)

    def policy(
        self, state: OnPolicyState, obs: Array, memory: PyTree = None, valid: Array | None = None
    ) -> tuple[Distribution, Array]:
        """Return the distribution over flat, legal actions, and values `[N]`, for `obs [N, ...]`.

        A recurrent network starts from `memory`, and resets it after each row that is not `valid`.
        """
        return self._forward(state, obs, memory, valid)[:2]

    def values(self, state: OnPolicyState, obs: Array, memory: PyTree = None) -> Array:
        """Return state values `[B]` in the rewards' own units, undoing any reward normalisation."""
        value = self.policy(state, obs, memory)[1]
        return value if state.return_moments is None else value * _reward_unit(state.return_moments)

    def act(
        self, state: Any, obs: Array, key: Array, memory: PyTree = None, mode: Mode = "train"
    ) -> tuple[Array, PyTree, PyTree]:
        """Return actions `[B, ...]`, the new recurrent state, and extras `log_prob` and `value`.

        Actions are sampled in training, and in `"eval"` if `eval_policy` says so; else greedy.
        """
        respond = self.behavior if mode == "train" else self._policy_step
        policy, value, memory = respond(state, obs, memory)
        sampled = mode == "train" or (mode == "eval" and self.eval_policy == "sampled")
        action = policy.sample(key) if sampled else policy.mode()
        extras = {"log_prob": policy.log_prob(action), "value": value}
        return action.reshape(len(obs), *state.spec.action_shape), memory, extras

    def behavior(self, state: Any, obs: Array, memory: PyTree = None) -> PolicyOutput:
        """Return the behaviour policy, values `[B]` and new recurrent state for `obs [B, ...]`."""
        return self._policy_step(state, obs, memory)

    def features(self, state: OnPolicyState, obs: Array) -> Array:
        """Return the output `[B, F]` of the policy's torso for raw observations `[B, ...]`."""
        network = self._network(state.spec)
        return modes.features(network, state.params, _without_mask(state, obs))

    def learn(
        self, state: OnPolicyState, replay: Array | None, rollout: Rollout, key: Array
    ) -> tuple[OnPolicyState, Array | None, Metrics]:
        """Compute advantages for a rollout `[T, B, ...]`, and train on them with `improve`.

        There is no replay buffer: `replay` holds the running returns `[B]` that scale the rewards.
        It also updates both normalisers, and adds the metric `explained_variance`.
        """
        state, rollout = self._with_bonus(state, rollout)
        state, replay = track_returns(state, replay, rollout, self.gamma)
        batch = self.batch(state, rollout)
        state, metrics = self.improve(state, batch, key)
        # After the updates, so that they normalise observations as the acting policy did.
        state = self._track(state, batch)
        return state, replay, {**metrics, "explained_variance": explained_variance(batch)}

    def batch(self, state: OnPolicyState, rollout: Rollout) -> PolicyBatch:
        """Turn a rollout into `[T * B, ...]` rows in time order, with GAE and value targets.

        Rewards are scaled first if `normalize_rewards` is on.
        """
        steps = rollout.transitions()
        value, next_value = steps.extras["value"], next_values(self, state, rollout)
        reward, discount = scale_rewards(state, steps.reward), self.gamma * steps.discount
        advantage = gae(reward, discount, value, next_value, steps.last, self.lam)
        return policy_batch(rollout, advantage, target=advantage + value)

    def improve(self, state: Any, batch: PolicyBatch, key: Array) -> tuple[Any, Metrics]:
        """Run the algorithm's updates on a rollout's batch `[N, ...]`; return state and metrics."""
        raise NotImplementedError

    def loss(self, params: PyTree, state: Any, batch: PolicyBatch) -> tuple[Array, Metrics]:
        """Return the weighted sum of the policy, value, entropy and bound losses, and metrics.

        With `normalize_advantages`, those of the batch `[N, ...]` are standardised first.
        """
        current = state.replace(params=params)
        policy, value = self.policy(current, batch.obs, batch.memory, batch.valid)
        if self.normalize_advantages:
            batch = batch._replace(advantage=standardize(batch.advantage, batch.valid, state.axis))
        policy_loss, metrics = self.policy_loss(
            state, batch, log_prob_of_batch(state, policy, batch)
        )
        value_loss = self.value_loss(state, batch, value)
        entropy_loss = losses.entropy_loss(policy.entropy(), batch.valid)
        penalty, std = bound_loss(state, policy, batch)
        loss = policy_loss + self.value_weight * value_loss
        loss += self.now(self.entropy_weight, state) * entropy_loss
        loss += self.bound_weight * penalty
        parts = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": -entropy_loss}
        return loss, parts | metrics | std

    def policy_loss(
        self, state: OnPolicyState, batch: PolicyBatch, log_prob: Array
    ) -> tuple[Array, Metrics]:
        """Return the policy's loss and metrics, given the actions' log-probabilities `[N]`."""
        raise NotImplementedError

    def value_loss(self, state: OnPolicyState, batch: PolicyBatch, value: Array) -> Array:
        """Return the mean over valid rows of `(value [N] − batch.target)²`."""
        return losses.value_loss(value, batch.target, valid=batch.valid)

    def _loss(self, params: PyTree, state: Any, *batch: Any) -> tuple[Array, Metrics]:
        loss, metrics = super()._loss(params, state, *batch)
        if self.anchor_weight is None:
            return loss, metrics
        rows = batch[0].obs, batch[0].memory, batch[0].valid
        then, now = (self.policy(state.replace(params=x), *rows)[0] for x in (state.anchor, params))
        drift = masked_mean(kl_divergence(then, now), batch[0].valid)
        return loss + self.now(self.anchor_weight, state) * drift, metrics | {"anchor_drift": drift}

    def _policy_step(self, state: OnPolicyState, obs: Array, memory: PyTree) -> PolicyOutput:
        if memory is None and self.init_memory(state.spec, len(obs)) is None:
            return *self.policy(state, obs, None, None), None
        policy, value, new_memory = self._forward(state, obs, memory, None)
        if overrides(self, "policy"):  # `policy` does not return the recurrent state
            policy, value = self.policy(state, obs, memory, None)
        return policy, value, new_memory

    def _forward(self, state: Any, obs: Array, memory: PyTree, valid: Array | None) -> PolicyOutput:
        network, seen = self._network(state.spec), _without_mask(state, obs)
        memory = self.init_memory(state.spec, len(obs)) if memory is None else memory
        if memory is None:
            policy, value = modes.apply(network, state.params, seen)
        else:
            policy, value, memory = modes.apply(network, state.params, seen, memory, valid)
        if state.spec.unmasked:
            policy = policy._replace(logits=masks.rule_out(state.spec, obs, policy.logits))
        return policy, value, memory

    def _track_if_skipped(
        self, old: Any, new: Any, replay: Any, rollout: Rollout
    ) -> tuple[Any, PyTree]:
        if (before := getattr(old, "return_moments", None)) is not None and hasattr(replay, "ndim"):
            state, running = track_returns(old, replay, rollout, self.gamma)
            moments = unless_updated(before, new.return_moments, state.return_moments)
            replay = jnp.where(new.return_moments.rows == before.rows, running, replay)
            new = new.replace(return_moments=moments)
        return super()._track_if_skipped(old, new, replay, rollout)

    @property
    def _hides_critic_parts(self) -> bool:
        return self.network is None and not overrides(self, "make_network", "make_parts")

    def _unused(self, spec: Spec) -> dict[str, str]:
        unused = super()._unused(spec) | {"warming_up": "an actor-critic has no warm-up"}
        gaussian = "std", "initial_std", "squash_mean"
        if self.shared_torso or "widths" in unused:
            unused["critic_widths"] = unused.get("widths", "agent.shared_torso is true")
        if self.network is not None:
            unused |= dict.fromkeys(("shared_torso", *gaussian, "make_parts"), unused["torso"])
        if spec.seen.for_policy is not spec.seen:
            unused["shared_torso"] = "critic_only needs two torsos"
        if spec.discrete:
            unused |= dict.fromkeys((*gaussian, "bound_weight"), "actions are discrete")
        return unused


def track_returns(
    state: OnPolicyState, running: Any, rollout: Rollout, gamma: float
) -> tuple[OnPolicyState, Any]:
    """Advance each environment's discounted return so far, `running [B]`, over a rollout.

    Returns the state with those returns added to its moments, and the new `running`. Without
    `normalize_rewards` nothing changes.
    """
    if state.return_moments is None:
        return state, running

    def add(returns: Array, step: Any) -> tuple[Array, Array]:
        returns = jnp.where(step.valid, gamma * returns + step.reward, 0)
        return returns, returns

    steps = rollout.transitions()
    start = jnp.zeros_like(steps.reward[0]) if running is None else running
    later, returns = jax.lax.scan(keeping_types(add), start, steps)
    # If `update` has already trained on the user's own unscaled batches, scaling never starts.
    counted = steps.valid & ((state.return_moments.rows > 0) | (state.updates == 0))
    moments = state.return_moments.update(*flatten_time((returns, counted)), state.axis)
    return state.replace(return_moments=moments), None if running is None else later


def scale_rewards(state: OnPolicyState, reward: Array) -> Array:
    """Divide rewards by the return's running std and clip to ±10, if `normalize_rewards` is on."""
    if state.return_moments is None:
        return reward
    limit = jnp.where(state.return_moments.rows > 0, LIMIT, jnp.inf)
    return jnp.clip(reward / _reward_unit(state.return_moments), -limit, limit)


def next_values(agent: ActorCriticAgent, state: OnPolicyState, rollout: Rollout) -> Array:
    """Return the value `[T, B]` of each transition's next observation.

    It shifts the values that were stored in acting by one step, and runs the network for the last.
    """
    steps = rollout.timesteps
    if rollout.memory is None:
        newest = agent.behavior(state, steps.obs[-1])[1]
    else:
        obs, valid = flatten_time((steps.obs, ~steps.last))
        newest = agent.policy(state, obs, rollout.memory, valid)[1].reshape(steps.last.shape)[-1]
    return jnp.concatenate([rollout.extras["value"][1:], newest[None]])


def policy_batch(rollout: Rollout, advantage: Array, target: Array) -> PolicyBatch:
    """Flatten a rollout with its advantages and value targets `[T, B]` into `[T * B, ...]` rows."""
    steps, extras = rollout.transitions(), rollout.extras
    acted = steps.obs, steps.action, extras["log_prob"], extras["value"]
    rows = PolicyBatch(
        *acted, advantage, target, steps.valid, None, extras.get("proximal_log_prob")
    )
    return flatten_time(rows)._replace(memory=rollout.memory)


def log_prob_of_batch(state: OnPolicyState, policy: Distribution, batch: Any) -> Array:
    """Return the log-probabilities `[N]` of the batch's actions under `policy`."""
    chex.assert_shape(batch.action, (len(batch.obs), *state.spec.action_shape))
    return policy.log_prob(batch.action.reshape(policy.mode().shape))


def bound_loss(state: OnPolicyState, policy: Any, batch: PolicyBatch) -> tuple[Any, Metrics]:
    """Return a penalty on a Gaussian's mean beyond ±1, and the policy's mean std as a metric.

    The penalty is the squared excess, summed over bounded components and averaged over valid rows.
    For any other distribution it returns 0 and no metrics.
    """
    if not isinstance(policy, Gaussian | Hybrid):
        return 0.0, {}
    bounded = state.spec.bounded.reshape(-1)[len(state.spec.choices) :]
    excess = jnp.maximum(jnp.abs(policy.mean) - 1, 0) * bounded
    std = masked_mean(jnp.exp(policy.log_std).mean(axis=-1), batch.valid)
    return masked_mean(jnp.square(excess).sum(axis=-1), batch.valid), {"std": std}


def explained_variance(batch: PolicyBatch) -> Array:
    """Return 1 − Var(advantage) / Var(target) over valid rows, or 0 for constant targets."""
    errors, targets = (Moments.of(x, batch.valid).var for x in (batch.advantage, batch.target))
    return jnp.where(targets > 0, 1 - errors / targets, 0)


def _without_mask(state: OnPolicyState, obs: Array) -> Array:
    chex.assert_shape(obs, (None, *state.spec.obs_shape))
    return masks.split(state.spec, obs)[0]


def _reward_unit(returns: Moments) -> Array:
    """Return the divisor for rewards: the std of returns, but at least a fifth of their mean.

    Without that floor, nearly constant returns would get every reward clipped.
    """
    return jnp.maximum(returns.std, jnp.abs(returns.mean) / (LIMIT / 2))


def _check_outputs(outputs: Any, spec: Spec) -> None:
    """Raise an `InputError` unless `outputs` is a distribution and a value of the right shapes."""
    size = math.prod(spec.action_shape)
    wanted: Any = Gaussian((1, size), (1, size))  # type: ignore[arg-type]
    if spec.discrete:
        kind: Any = MultiCategorical if spec.action_shape else Categorical
        wanted = kind((1, size, max(spec.choices)) if spec.action_shape else (1, *spec.choices))
    elif count := len(spec.choices):
        shape: Any = (1, size - count)
        wanted = Hybrid((1, count, max(spec.choices)), shape, shape)  # type: ignore[arg-type]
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
