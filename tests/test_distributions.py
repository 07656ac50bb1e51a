import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl.distributions import epsilon_greedy, epsilon_greedy_probabilities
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
