import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import IQN, Batch, losses
from tests.helpers import KEY, SPEC

ONE = jnp.ones(1)
BATCH = Batch(jnp.zeros((1, 1)), jnp.array([0]), ONE, ONE / 2, jnp.ones((1, 1)))
LEVELS = jnp.array([[0.1, 0.9]])


class Uniforms(nn.Module):
    """Each action's return is uniform on [start, start + 1], and one more after observation 1."""

    @nn.compact
    def __call__(self, obs, levels, key=None, draws=1):
        start = self.param("start", lambda _: jnp.array([0, np.log(3)], jnp.float32))
        return (obs + start)[..., None] + levels[:, None]


def returns(online=None, **settings):
    agent = IQN(network=Uniforms(), **settings)
    state = agent.init(KEY, SPEC)
    params = state.params if online is None else {"params": {"start": jnp.array(online)}}
    return agent.returns(params, state, BATCH, LEVELS, KEY)[0]


def test_a_target_is_the_best_actions_quantile_and_double_q_lets_the_online_network_choose():
    np.testing.assert_allclose(returns([9.0, 0.0]), 1 + (1 + np.log(3) + LEVELS[0]) / 2, rtol=1e-6)
    np.testing.assert_allclose(returns([9.0, 0.0], double_q=True), 1 + (1 + LEVELS[0]) / 2)


def test_munchausen_targets_add_the_log_policy_and_the_next_entropy():
    # At temperature 1 the policy is (¼, ¾), and log ¼ is below the clip. At 2 it is not.
    soft = 1 + np.log(4) + LEVELS[0]  # the log of the summed exponentials
    found = returns(munchausen=True, munchausen_temperature=1)
    np.testing.assert_allclose(found, 1 - 0.9 + soft / 2, rtol=1e-6)
    q, action = jnp.array([[0, 0.5 * np.log(3), -np.inf]]), jnp.array([0])
    assert losses.munchausen_bonus(q, action, 0.5) == pytest.approx(0.5 * np.log(0.25))
    quantiles = jnp.array([[[0], [0.5 * np.log(3)], [99]]])
    assert losses.soft_quantiles(quantiles, q, 0.5) == pytest.approx(0.5 * np.log(4))


def test_values_are_mean_returns():
    agent = IQN(network=Uniforms())
    values = agent.values(agent.init(KEY, SPEC), BATCH.obs)
    np.testing.assert_allclose(values, [[0.5, 0.5 + np.log(3)]], rtol=1e-6)


@pytest.mark.long
def test_the_quantile_loss_and_its_gradient_are_those_of_the_formula():
    def formula(quantiles, levels, targets):
        u = targets[:, None] - quantiles[..., None]
        huber = jnp.where(jnp.abs(u) <= 1, u**2 / 2, jnp.abs(u) - 0.5)
        return (jnp.abs(levels[..., None] - (u < 0)) * huber).mean(axis=(1, 2))

    random = np.random.default_rng(0)
    arrays = random.normal(size=(3, 4)), random.random((3, 4)), random.normal(size=(3, 11))
    for transform in (lambda f: f, jax.jacobian, jax.hessian):
        found, wanted = (transform(f)(*arrays) for f in (losses.quantile_huber_error, formula))
        np.testing.assert_allclose(found, wanted, atol=1e-6)
    assert not jax.jacobian(losses.quantile_huber_error, 2)(*arrays).any()


@pytest.mark.long
def test_it_learns_the_quantiles_of_a_reward():
    agent = IQN(widths=[16, 16], learning_rate=1e-2, quantiles=16)

    def update(state, key):
        reward, zeros = 40 * jax.random.uniform(key, (64,)), jnp.zeros(64)
        batch = Batch(jnp.ones((64, 1)), zeros.astype(int), reward, zeros, jnp.ones((64, 1)))
        state, _ = agent.update(state, batch)
        return state, agent.outputs(state.params, SPEC, batch.obs[:1], jnp.array([[0.2, 0.5, 0.8]]))

    _, learnt = jax.lax.scan(update, agent.init(KEY, SPEC), jax.random.split(KEY, 1_500))
    np.testing.assert_allclose(learnt[-500:, 0, 0].mean(axis=0), [8, 20, 32], atol=1)
