import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import InputError, SimbaV2, Trainer, envs
from purerl.distributions import TanhGaussian
from purerl.envs.jax.twins import Pendulum
from tests.agents.test_td3 import BOX, batch_of
from tests.helpers import KEY, plain


class Chances(nn.Module):
    """Two critics on the returns −10, 0 and 10, whose means are 5 and 0."""

    def setup(self):
        self.mean = self.param("mean", nn.initializers.zeros, ())
        chances = jnp.array([[0.1, 0.3, 0.6], [0.25, 0.5, 0.25]])
        self.critics = self.param("critics", lambda _: jnp.log(chances))

    def __call__(self, obs):
        return self.mean

    def policy(self, obs):
        return TanhGaussian(jnp.full((len(obs), 1), self.mean), jnp.zeros((len(obs), 1)))

    def q(self, obs, action):
        return self.critics[:, None] + 0 * action


@pytest.mark.long
def test_the_target_is_the_lower_critics_distribution_moved_by_the_scaled_reward():
    agent = plain(SimbaV2)(network=Chances(), atoms=3, gamma=0.5, initial_temperature=1e-9)
    state = agent._track(agent.init(KEY, BOX), batch := batch_of(4))
    assert agent.reward_scale(state) == pytest.approx(0.2)  # returns reach 1 / (1 − γ) = 2
    found, metrics = agent.gradient(state.params, state, batch, None)
    # 5 + 0.9 × (−10, 0, 10) is −4, 5 and 14, of which the last is clipped to 10.
    target = 0.25 * np.array([0.4, 0.6, 0]) + 0.5 * np.array([0, 0.5, 0.5]) + [0, 0, 0.25]
    wanted = np.array([[0.1, 0.3, 0.6], [0.25, 0.5, 0.25]]) - target
    np.testing.assert_allclose(found["network"]["params"]["critics"], wanted, atol=1e-5)
    np.testing.assert_allclose(metrics["td_error"], (1 + 4) / 2, atol=1e-4)


def test_the_entropy_bonus_is_only_for_the_excess_over_the_target():
    def error(target_entropy):
        settings = {"initial_temperature": 0.1, "target_entropy": target_entropy, "num_critics": 1}
        agent = plain(SimbaV2)(widths=[4], critic_widths=[4], atoms=None, **settings)
        state = agent.init(KEY, BOX)
        return agent.loss(state.params, state, batch_of(4), None)[1]["td_error"]

    np.testing.assert_allclose(error(-2) - error(None), 0.9 * 0.1 * 1.5, rtol=1e-4)


class Scaled(Pendulum):
    def __init__(self, factor):
        self.factor = factor

    def advance(self, state, action, key):
        state, reward, *rest = super().advance(state, action, key)
        return state, self.factor * reward, *rest


@pytest.mark.parametrize("atoms", [None, 11])
@pytest.mark.long
def test_the_size_of_rewards_changes_only_the_values_and_weights_keep_their_length(atoms):
    agent = SimbaV2(widths=[8], critic_widths=[8], atoms=atoms, warmup=64, capacity=999)
    states = []
    for factor in (1, 1024):
        trainer = Trainer(agent, envs.make(Scaled(factor), 4))
        states.append(trainer.step(trainer.init(KEY), 30)[0].train)
    chex.assert_trees_all_equal(states[0].params, states[1].params)
    small, large = (agent.values(state, np.ones((1, 3))) for state in states)
    assert large == pytest.approx(1024 * small)
    assert states[0].updates > 50
    leaves = jax.tree.leaves_with_path(states[0].params)
    lengths = [np.linalg.norm(x, axis=0) for path, x in leaves if "unit_kernel" in str(path)]
    np.testing.assert_allclose(np.concatenate(lengths), 1, rtol=1e-5)


def test_critics_of_another_size_are_refused():
    agent = plain(SimbaV2)(network=Chances())
    with pytest.raises(InputError, match=r"shape \(1, 101\), not \(1, 3\)"):
        agent.values(agent.init(KEY, BOX), jnp.zeros((1, 1)))
