"""SAC's loss for actions with discrete parts (Christodoulou, 2019; Delalleau et al., 2019).

A critic takes the continuous components, and gives a value for each of the J combinations of the
discrete ones. So the expectation over those is exact, and has a temperature of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purerl.agents.continuous import squared_critic_loss
from purerl.distributions import TanhGaussian, TanhHybrid
from purerl.jax_utils import masked_mean
from purerl.types import Array, Batch, Metrics, PyTree, Spec

MOST_COMBINATIONS = 4_096


def combination(spec: Spec, action: Array) -> Array:
    """Return the number `[B]` of the combination that flat actions `[B, P]` have chosen."""
    strides = np.cumprod([1, *spec.choices[:0:-1]])[::-1]
    return (action[:, : len(strides)].astype(jnp.int32) * strides).sum(axis=-1)


def log_probabilities(spec: Spec, policy: TanhHybrid) -> Array:
    """Return the log-probability `[B, J]` of each combination, or −∞ for one that is masked."""
    each, joint = jax.nn.log_softmax(policy.logits), jnp.zeros((len(policy.logits), 1))
    for place, count in enumerate(spec.choices):
        joint = (joint[:, :, None] + each[:, None, place, :count]).reshape(len(joint), -1)
    return joint


def loss(agent: Any, params: PyTree, state: Any, batch: Batch) -> tuple[Array, Metrics]:
    """Return the summed critic, actor and temperature losses on `batch [N, ...]`, and metrics."""
    spec, valid, fixed = state.spec, batch.valid, jax.lax.stop_gradient(params)
    (key, next_key), obs = jax.random.split(state.noise_key()), jax.lax.stop_gradient(batch.obs)
    temperatures = jnp.exp(fixed["log_temperature"])

    def soft_value(actor: PyTree, critics: PyTree, obs: Array, key: Array) -> tuple[Array, ...]:
        """Return the values `[N]`, both parts' entropies `[N, 2]`, and the legal combinations."""
        policy = agent.policy(actor, spec, obs)
        amounts, log_density = TanhGaussian(*policy[1:]).sample_with_log_prob(key)
        log_p = log_probabilities(spec, policy)
        p, legal = jnp.exp(log_p), log_p > -jnp.inf
        entropies = jnp.stack([-(p * jnp.where(legal, log_p, 0)).sum(axis=-1), -log_density], -1)
        q = agent._apply(critics, spec, "q", obs, amounts).min(axis=0)
        return (p * q).sum(axis=-1) + (entropies * temperatures).sum(axis=-1), entropies, legal

    next_value = soft_value(fixed, state.target_params, batch.next_obs, next_key)[0]
    q = agent.q(params, spec, batch.obs, batch.action)
    value_loss, error = squared_critic_loss(q, batch, next_value)

    value, entropies, legal = soft_value(params, fixed, obs, key)
    policy_loss = -masked_mean(value, valid)
    entropy = [masked_mean(each, valid) for each in jax.lax.stop_gradient(entropies).T]
    most = masked_mean(jnp.log(legal.sum(axis=-1)), valid)
    components = len(spec.action_low) - len(spec.choices)
    target = -components if agent.target_entropy is None else agent.target_entropy
    excess = entropy[0] - agent.now(agent.choice_entropy, state) * most, entropy[1] - target
    temperature_loss = (params["log_temperature"] * jnp.stack(excess)).sum()
    metrics = {"td_error": error, "value_loss": value_loss, "policy_loss": policy_loss}
    metrics |= {"entropy": entropy[0], "choice_temperature": temperatures[0]}
    if components:
        metrics |= {"entropy": entropy[0] + entropy[1], "temperature": temperatures[1]}
    return value_loss + policy_loss + temperature_loss, metrics
