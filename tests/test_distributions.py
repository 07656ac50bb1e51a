import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from purerl.distributions import (
    Categorical,
    Gaussian,
    MultiCategorical,
    TanhGaussian,
    epsilon_greedy,
    epsilon_greedy_probabilities,
    soft_bound,
)
from tests.helpers import KEY

Q = jnp.array([0.0, 3.0, 1.0, 2.0])


@pytest.mark.parametrize(
    ("epsilon", "expected"), [(0, [0, 1, 0, 0]), (0.4, [0.1, 0.7, 0.1, 0.1]), (1, [0.25] * 4)]
)
def test_epsilon_greedy_frequencies(epsilon, expected):
    actions = jax.jit(epsilon_greedy)(KEY, jnp.tile(Q, (40_000, 1)), epsilon)
    np.testing.assert_allclose(np.bincount(actions, minlength=4) / 40_000, expected, atol=0.01)
    np.testing.assert_allclose(epsilon_greedy_probabilities(Q, epsilon), expected, atol=1e-6)


def test_epsilon_greedy_under_vmap_and_grad():
    keys = jax.random.split(KEY, 50)
    assert set(jax.vmap(epsilon_greedy, (0, None, None))(keys, Q, 1.0).tolist()) == {0, 1, 2, 3}
    slope = jax.grad(lambda epsilon: epsilon_greedy_probabilities(Q, epsilon) @ Q)(0.1)
    assert slope == pytest.approx(Q.mean() - Q.max())


def test_a_column_of_epsilons_is_an_error():
    with pytest.raises(AssertionError, match="shape"):
        epsilon_greedy(KEY, jnp.zeros((3, 2)), jnp.zeros((3, 1)))


def test_categorical_choices_with_one_ruled_out():
    logits = jnp.log(jnp.array([0.25, 0.75, 0])) + 3
    draws = Categorical(jnp.tile(logits, (20_000, 1))).sample(KEY)
    np.testing.assert_allclose(np.bincount(draws, minlength=3) / 20_000, [0.25, 0.75, 0], atol=0.01)
    entropy = -(0.25 * np.log(0.25) + 0.75 * np.log(0.75))
    both = MultiCategorical(jnp.stack([logits, jnp.zeros(3)]))
    assert both.mode().tolist() == [1, 0]
    assert both.log_prob(jnp.array([0, 2])) == pytest.approx(np.log(0.25 / 3))
    assert both.entropy() == pytest.approx(entropy + np.log(3))
    gradient = jax.grad(lambda d: d.entropy() + d.log_prob(jnp.array([0, 2])))(both)
    assert jnp.isfinite(gradient.logits).all()


def test_gaussian_against_scipy():
    mean, std, action = np.float32([[1, -2]]), np.float32([[0.5, 3]]), np.float32([[4, 0]])
    gaussian, reference = Gaussian(mean, np.log(std)), scipy.stats.norm(mean, std)
    np.testing.assert_allclose(gaussian.log_prob(action), reference.logpdf(action).sum(1), 1e-6)
    np.testing.assert_allclose(gaussian.entropy(), reference.entropy().sum(1), 1e-6)
    draws = jax.vmap(gaussian.sample)(jax.random.split(KEY, 20_000))
    np.testing.assert_allclose([draws.mean(0), draws.std(0)], [mean, std], atol=0.06)


def test_actions_of_the_wrong_shape_are_an_error():
    column = jnp.zeros((4, 1))
    with pytest.raises(AssertionError, match="shape"):
        Gaussian(column, column).log_prob(jnp.zeros(4))
    with pytest.raises(AssertionError, match="shape"):
        Categorical(jnp.zeros((4, 2))).log_prob(column.astype(int))


def test_a_soft_bound_holds_and_its_gradient_never_dies():
    x = jnp.array([-1e6, -50, 0, 50, 1e6])
    values, slopes = jax.vmap(jax.value_and_grad(lambda x: soft_bound(x, -5, 2, at_zero=-1)))(x)
    np.testing.assert_allclose(values, [-5, -5, -1, 2, 2], atol=0.02)
    assert slopes[2] == pytest.approx(1)
    assert (slopes > 0).all()


def test_the_squashed_log_probability_is_the_density_and_stays_finite_at_the_bounds():
    mean = jnp.array([[0.3, -0.5], [40, -40]])
    policy = TanhGaussian(mean, jnp.full((2, 2), np.log(0.7)))
    action, log_prob = policy.sample_with_log_prob(KEY)
    u = np.float64(Gaussian(*policy).sample(KEY))
    density = scipy.stats.norm.logpdf(u, mean, 0.7) + 2 * np.log(np.cosh(u))
    np.testing.assert_allclose(log_prob, density.sum(axis=-1), rtol=1e-4)
    np.testing.assert_allclose(action, np.tanh(u), atol=1e-6)
