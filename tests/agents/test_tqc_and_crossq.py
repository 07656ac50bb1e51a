import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import TQC, Batch, CrossQ, InputError
from purerl.distributions import TanhGaussian
from purerl.networks import BatchRenorm
from tests.agents.test_td3 import BOX, batch_of
from tests.helpers import KEY


class Quantiles(nn.Module):
    """Two critics of two quantiles each, which rise with the action by 1 and by 3."""

    def setup(self):
        self.mean = self.param("mean", nn.initializers.zeros, ())
        self.critics = self.param("critics", lambda _: jnp.array([[0.0, 2.0], [50.0, 60.0]]))

    def __call__(self, obs):
        return self.mean

    def policy(self, obs):
        return TanhGaussian(jnp.full((len(obs), 1), self.mean), jnp.full((len(obs), 1), -12.0))

    def q(self, obs, action):
        return self.critics[:, None] + jnp.array([1.0, 3.0])[:, None, None] * action


def test_tqc_drops_the_highest_of_all_critics_quantiles_and_its_policy_climbs_their_mean():
    agent = TQC(network=Quantiles(), quantiles=2, dropped_quantiles=1, initial_temperature=1e-9)
    state = agent.init(KEY, BOX)
    found = agent.gradient(state.params, state, batch_of(3), None)[0]["network"]["params"]
    # The targets are 1 + 0.9 × (0, 2), and the levels ¼ and ¾.
    slopes = [[-0.25, (0.25 - 0.75 * 0.8) / 2], [0.75, 0.25]]
    np.testing.assert_allclose(found["critics"], np.array(slopes) / 4, atol=1e-4)
    assert found["mean"] == pytest.approx(-2, abs=1e-4)


def test_tqc_refuses_to_drop_all_and_critics_of_another_size():
    with pytest.raises(InputError, match="dropped_quantiles: should be below"):
        TQC(quantiles=2)
    agent = TQC(network=Quantiles())
    with pytest.raises(InputError, match=r"shape \(1, 25\), not \(1, 2\)"):
        agent.values(agent.init(KEY, BOX), jnp.zeros((1, 1)))


def test_crossq_normalises_both_halves_together_and_keeps_no_target():
    agent = CrossQ(widths=[], critic_widths=[], num_critics=1, initial_temperature=1e-9)
    state = agent.init(KEY, BOX)
    state.params["network"]["params"]["critics_0"]["value"]["kernel"] = jnp.array([[1.0], [0.0]])
    obs = jnp.array([[2.0], [4.0]])
    batch = Batch(obs, 0 * obs, jnp.ones(2), jnp.full(2, 0.5), obs + 4)
    new, metrics = jax.jit(agent.update)(state, batch)
    q, next_q = (np.array([[2, 4], [6, 8]]) - 5) / np.sqrt(5 + 1e-3)
    np.testing.assert_allclose(metrics["td_error"], np.abs(1 + 0.5 * next_q - q), rtol=1e-5)
    statistics = new.params["network"]["batch_stats"]
    means = [
        statistics[part]["layers"]["BatchRenorm_0"]["mean"][0] for part in ("critics_0", "torso")
    ]
    np.testing.assert_allclose(means, [0.05, 0.03], rtol=1e-4)  # each has seen one batch
    assert new.target_params is None


@pytest.mark.parametrize(("warmup", "scale", "shift"), [(9, 1, 0), (0, 2, 1)])
def test_after_its_warmup_renormalisation_gives_what_evaluation_would(warmup, scale, shift):
    layer, x = BatchRenorm(warmup), jnp.array([[-1.0, 60.0], [3.0, 80.0]])
    variables = layer.init(KEY, x)
    y, _ = layer.apply(variables, x, train=True, mutable="batch_stats")
    np.testing.assert_allclose(y[:, 0], np.array([-1, 1]) * scale + shift, atol=2e-3)
    np.testing.assert_allclose(y[:, 1], [-1, 1] if warmup else [5 - 3, 5 + 3], atol=2e-3)  # bounded
    np.testing.assert_allclose(layer.apply(variables, x), x, rtol=1e-3)
