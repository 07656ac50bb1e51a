import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl.losses import (
    categorical_projection,
    categorical_q_learning_error,
    clipped_surrogate_loss,
    double_q_learning_error,
    entropy_loss,
    huber_loss,
    policy_gradient_loss,
    q_learning_error,
    squared_loss,
    value_loss,
)

Q = jnp.zeros((3, 2))
ACTION = jnp.array([0, 1, 0])
REWARD = jnp.array([1.0, 2.0, 30.0])
DISCOUNT = jnp.array([0.9, 0.0, 0.0])
NEXT_Q = jnp.array([[10.0, -1.0], [5.0, 20.0], [30.0, 0.0]])
ARGUMENTS = (Q, ACTION, REWARD, DISCOUNT, NEXT_Q)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap])
def test_each_row_has_its_own_target(transform):
    np.testing.assert_allclose(transform(q_learning_error)(*ARGUMENTS), [10, 2, 30])


def test_double_q_picks_with_one_network_and_values_with_the_other():
    error = double_q_learning_error(Q + jnp.array([1, 2]), *ARGUMENTS[1:], -NEXT_Q)
    np.testing.assert_allclose(error, [1 - 0.9 - 1, 2 - 2, 30 - 1], rtol=1e-6)


def test_gradients_reach_the_chosen_value_alone():
    def loss(q, reward, discount, next_q, weight):
        return squared_loss(q_learning_error(q, ACTION, reward, discount, next_q), weight)

    q, *others = jax.grad(loss, range(5))(Q, REWARD, DISCOUNT, NEXT_Q, jnp.ones(3))
    np.testing.assert_allclose(3 * q, [[-10, 0], [0, -2], [-30, 0]], rtol=1e-6)
    assert not any(gradient.any() for gradient in others)


@pytest.mark.parametrize("loss", [huber_loss, squared_loss])
def test_no_error_is_no_loss_whatever_the_weights(loss):
    q = jnp.array([[10.0, 0], [0, 2], [30, 0]])
    assert loss(q_learning_error(q, *ARGUMENTS[1:]), jnp.array([0.1, 0.5, 1000])) == 0


def test_values_of_the_losses():
    error, weight = jnp.array([0.5, -3.0]), jnp.array([1.0, 0.5])
    assert squared_loss(error, weight) == pytest.approx((0.125 + 0.5 * 4.5) / 2)
    assert huber_loss(error, weight) == pytest.approx((0.125 + 0.5 * 2.5) / 2)
    np.testing.assert_allclose(2 * jax.grad(huber_loss)(error), [0.5, -1])


def test_means_divide_by_the_valid_count():
    error = jnp.array([2.0, 100.0])
    assert squared_loss(error, valid=jnp.array([True, False])) == 2
    assert squared_loss(error, valid=jnp.array([False, False])) == 0


@pytest.mark.parametrize("position", [1, 2, 3])
def test_a_column_is_an_error_not_a_broadcast(position):
    arguments = [a[:, None] if i == position else a for i, a in enumerate(ARGUMENTS)]
    with pytest.raises(AssertionError, match="shape"):
        q_learning_error(*arguments)


@pytest.mark.parametrize("loss", [huber_loss, squared_loss])
def test_a_column_of_weights_is_an_error(loss):
    with pytest.raises(AssertionError, match="shape"):
        loss(REWARD, jnp.ones((3, 1)))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -1), (0.5, -2, 1.6, 0), (1.5, -2, 3, 3)],
)
def test_the_surrogate_clips_gains_and_never_losses(ratio, advantage, loss, slope):
    arguments = jnp.log(jnp.array([ratio])) - 1, -jnp.ones(1), jnp.float32([advantage])
    value, slopes = jax.value_and_grad(clipped_surrogate_loss, (0, 1, 2))(*arguments, 0.2)
    np.testing.assert_allclose([value, *np.ravel(slopes)], [loss, slope, 0, 0], rtol=1e-5)


def test_the_policy_gradient_does_not_flow_into_advantages():
    slopes = jax.grad(policy_gradient_loss, (0, 1))(-jnp.ones(2), jnp.array([4.0, -6.0]))
    np.testing.assert_array_equal(slopes, [[-2, 3], [0, 0]])
    assert entropy_loss(jnp.array([1.0, 9.0]), jnp.array([True, False])) == -1


@pytest.mark.parametrize(
    ("value", "clip", "loss", "slope"),
    [(4, None, 1, -2), (4, 1, 16, 0), (0.5, 1, 20.25, -9), (-3, 1, 64, -16)],
)
def test_the_value_loss(value, clip, loss, slope):
    arguments = jnp.float32([value]), jnp.array([5.0]), jnp.zeros(1)
    result, slopes = jax.value_and_grad(value_loss, (0, 1, 2))(*arguments, clip)
    np.testing.assert_allclose([result, *np.ravel(slopes)], [loss, slope, 0, 0])


@pytest.mark.parametrize(
    "loss", [policy_gradient_loss, value_loss, lambda a, b: clipped_surrogate_loss(a, a, b, 0.2)]
)
def test_a_column_of_targets_or_advantages_is_an_error(loss):
    with pytest.raises(AssertionError, match="shape"):
        loss(REWARD, jnp.ones((3, 1)))


def test_the_categorical_projection_splits_between_neighbours_and_stops_at_the_ends():
    support, returns = jnp.array([-1.0, 1, 3]), jnp.array([[0.5, 1, 9], [-7, -1, 3]])
    found = categorical_projection(returns, jnp.array([[0.4, 0.5, 0.1]] * 2), support)
    np.testing.assert_allclose(found, [[0.1, 0.8, 0.1], [0.9, 0, 0.1]], atol=1e-6)


def test_the_categorical_error_ignores_the_future_at_an_end_and_its_target_has_no_gradient():
    def error(logits, next_logits, reward):
        action, zero, support = jnp.array([1]), jnp.zeros(1), jnp.arange(3.0)
        arguments = logits, action, reward, zero, next_logits, jnp.zeros((1, 2)), support
        return categorical_q_learning_error(*arguments)[0]

    logits = jnp.log(jnp.array([[[0.1, 0.1, 0.8], [0.25, 0.25, 0.5]]]))
    value, grads = jax.value_and_grad(error, (0, 1, 2))(logits, -logits, jnp.array([0.5]))
    assert value == pytest.approx(np.log(2), rel=1e-5)
    np.testing.assert_allclose(grads[0][0], [[0, 0, 0], [-0.25, -0.25, 0.5]], atol=1e-6)
    assert not grads[1].any()
    assert not grads[2].any()
