import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import QRDQN, Batch, losses
from purerl.optimizers import Adam
from tests.helpers import KEY, SPEC, plain

ONE = jnp.ones(1)
BATCH = Batch(jnp.zeros((1, 1)), jnp.array([0]), ONE, ONE / 2, jnp.zeros((1, 1)))


class Table(nn.Module):
    """The same two quantiles of each of two actions, for every observation."""

    @nn.compact
    def __call__(self, obs):
        return jnp.broadcast_to(self.param("z", nn.initializers.zeros, (2, 2)), (len(obs), 2, 2))


def loss(online, target, **settings):
    agent = plain(QRDQN)(network=Table(), quantiles=2, **settings)
    online, target = ({"params": {"z": jnp.float32(each)}} for each in (online, target))
    state = agent.init(KEY, SPEC).replace(params=online, target_params=target)
    return agent.loss(online, state, BATCH, agent.targets(state, BATCH))


@pytest.mark.parametrize("kappa", [0.25, 1.5])
def test_the_loss_is_the_papers(kappa):
    # The second action has the better mean, so the targets are 1 + [2, 4] / 2.
    u = np.array([2, 3]) - np.array([[1], [2.5]])
    huber = np.where(np.abs(u) <= kappa, u**2 / 2, kappa * (np.abs(u) - kappa / 2)) / kappa
    wanted = (np.abs(np.array([[0.25], [0.75]]) - (u < 0)) * huber).mean(axis=1).sum()
    found, metrics = loss([[1, 2.5], [0, 0]], [[-9, 9], [2, 4]], kappa=kappa)
    assert (found, metrics["td_error"][0]) == pytest.approx((wanted, 0.75))


def test_double_q_lets_the_online_network_choose_and_the_action_gap_lowers_a_worse_action():
    target = [[0, 4], [6, 6]]
    assert loss([[1, 1], [0, 0]], target, double_q=True)[1]["td_error"] == 1 + 2 / 2 - 1
    assert loss([[1, 1], [1, 2]], target, action_gap=0.5)[1]["td_error"] == 1 - 0.25 + 6 / 2 - 1


def test_an_observation_with_no_legal_action_has_a_finite_penalty():
    assert losses.action_gap_penalty(jnp.full((1, 2), -jnp.inf), jnp.array([0])) == -1


def test_it_learns_the_quantiles_of_a_reward():
    agent = plain(QRDQN)(
        network=Table(), quantiles=2, kappa=0.01, optimizer=Adam(), learning_rate=0.03
    )
    zeros = jnp.zeros((101, 1))
    batch = Batch(zeros, jnp.zeros(101, int), jnp.linspace(0, 4, 101), zeros[:, 0], zeros)
    state = jax.lax.fori_loop(0, 400, lambda _, s: agent.update(s, batch)[0], agent.init(KEY, SPEC))
    np.testing.assert_allclose(state.params["params"]["z"][0], [1, 3], atol=0.05)
