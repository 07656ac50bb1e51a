import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from purerl.returns import gae, lambda_returns, n_step_returns, n_step_window

T = 9
numbers = st.lists(st.floats(-10, 10, width=32), min_size=T, max_size=T).map(np.float32)
# A lost life has discount 0 without ending the episode.
ends = st.lists(st.sampled_from(["on", "on", "limit", "end", "life"]), min_size=T, max_size=T)


def flags(kinds):
    discounts = np.float32([0 if kind in ("end", "life") else 0.9 for kind in kinds])
    return discounts, np.array([kind in ("limit", "end") for kind in kinds])


@pytest.mark.parametrize(("discount", "advantage"), [(0.9, 5), (0, -4)])
def test_gae_at_a_time_limit_and_at_a_termination(discount, advantage):
    result = gae([1, 100], [discount, 0.9], [5, 0], [10, 0], [True, False], 0.95)
    assert result[0] == pytest.approx(advantage)


@pytest.mark.parametrize(("discount", "target"), [(0.9, 10), (0, 1.9)])
def test_n_step_at_a_time_limit_and_at_a_termination(discount, target):
    result = n_step_returns([1, 1, 100], [0.9, discount, 0.9], [7, 10, 7], [False, True, False], 3)
    assert result[0] == pytest.approx(target)


@given(numbers, numbers, ends, st.sampled_from([1, 2, 3, T, 50]))
def test_n_step_matches_a_plain_loop(rewards, next_values, kinds, n):
    discounts, last = flags(kinds)
    expected = []
    for start in range(T):
        total, scale = 0.0, 1.0
        for t in range(start, min(start + n, T)):
            total, scale = total + scale * rewards[t], scale * discounts[t]
            if last[t]:
                break
        expected.append(total + scale * next_values[t])
    result = jax.jit(n_step_returns, static_argnums=4)(rewards, discounts, next_values, last, n)
    np.testing.assert_allclose(result, expected, atol=1e-4)
    reward, discount, length = n_step_window(rewards[:n], discounts[:n], last[:n])
    assert reward + discount * next_values[length - 1] == pytest.approx(expected[0], abs=1e-4)


@given(numbers, numbers, numbers, ends, st.floats(0, 1))
def test_gae_matches_a_plain_loop(rewards, values, next_values, kinds, lam):
    discounts, last = flags(kinds)
    expected = np.zeros(T)
    for start in range(T):
        scale = 1.0
        for t in range(start, T):
            expected[start] += scale * (rewards[t] + discounts[t] * next_values[t] - values[t])
            scale *= discounts[t] * lam
            if last[t]:
                break
    result = jax.jit(gae)(rewards, discounts, values, next_values, last, lam)
    np.testing.assert_allclose(result, expected, atol=1e-4)


@given(numbers, numbers, ends, st.floats(0, 1))
def test_lambda_returns_match_their_recursion(rewards, next_values, kinds, lam):
    discounts, last = flags(kinds)
    expected = np.zeros(T)
    for t in reversed(range(T)):
        later = next_values[t] if last[t] or t == T - 1 else expected[t + 1]
        expected[t] = rewards[t] + discounts[t] * ((1 - lam) * next_values[t] + lam * later)
    result = jax.jit(lambda_returns)(rewards, discounts, next_values, last, lam)
    np.testing.assert_allclose(result, expected, atol=1e-4)


FUNCTIONS = [
    lambda rewards, other, last: gae(rewards, 0.5 * other, other, other, last, 1.0),
    lambda rewards, other, last: n_step_returns(rewards, 0.5 * other, other, last, 3),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_vmap_and_grad(function):
    rewards, ones = jnp.arange(12.0).reshape(4, 3), jnp.ones((4, 3))
    last = rewards % 5 == 4
    mapped = jax.vmap(function, in_axes=1, out_axes=1)(rewards, ones, last)
    np.testing.assert_allclose(mapped, function(rewards, ones, last))
    gradient = jax.grad(lambda rewards: function(rewards, ones, last)[0, 0])(rewards)
    np.testing.assert_allclose(gradient[:3, 0], [1, 0.5, 0.25])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_column_is_an_error_not_a_broadcast(function):
    with pytest.raises(AssertionError, match="shape"):
        function(jnp.ones((4, 1)), jnp.ones(4), jnp.zeros(4, bool))
