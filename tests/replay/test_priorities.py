import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl.replay import Priorities, importance_weights
from tests.helpers import KEY


def frequencies(priorities, draws=100_000):
    index, _ = jax.jit(Priorities.sample, static_argnums=2)(priorities, KEY, draws)
    return np.bincount(index, minlength=len(priorities.raw)) / draws


def test_drawing_and_updating_in_a_loop_never_copies_the_tree():
    def step(priorities, key):
        index, probability = priorities.sample(key, 32)
        return priorities.update(index, jnp.ones(32)), probability

    loop = jax.jit(lambda tree: jax.lax.scan(step, tree, jax.random.split(KEY)), donate_argnums=0)
    tree = jax.eval_shape(Priorities.create, np.zeros(10**6))
    assert loop.lower(tree).compile().memory_analysis().temp_size_in_bytes < 10**6


@pytest.mark.parametrize("scale", [1, 1000])
def test_frequencies_and_weights(scale):
    priorities = Priorities.create(scale * jnp.array([1, 2, 3, 4]), alpha=1)
    np.testing.assert_allclose(frequencies(priorities), [0.1, 0.2, 0.3, 0.4], atol=0.006)
    index, probability = priorities.sample(KEY, 100)
    np.testing.assert_allclose(importance_weights(probability, 1), 1 / (index + 1), rtol=1e-5)


def test_frequencies_through_several_levels():
    raw = np.zeros(5000, np.float32)
    raw[[0, 15, 16, 255, 256, 4095, 4096, 4999]] = np.arange(1, 9) ** 2
    written = Priorities.create(np.ones(5000), 0.5).update(jnp.arange(5000), raw)
    np.testing.assert_allclose(frequencies(written), np.sqrt(raw) / 36, atol=0.006)


def test_sums_follow_alpha_once_it_has_moved_by_a_hundredth():
    priorities = Priorities.create([1, 2, 0, 400], alpha=1)
    assert priorities.with_alpha(0.995).alpha == 1
    assert priorities.with_alpha(0.99).alpha == np.float32(0.99)
    uniform = priorities.with_alpha(0)
    np.testing.assert_allclose(frequencies(uniform), [1 / 3, 1 / 3, 0, 1 / 3], atol=0.006)
    assert (importance_weights(uniform.sample(KEY, 50)[1], 1) == 1).all()
    assert uniform.raw.tolist() == [1, 2, 0, 400]


@pytest.mark.long
def test_no_empty_row_is_drawn_after_a_million_writes():
    rows, filled = 100_003, 50_001

    def write(priorities, key):
        index = jax.random.randint(key, (1000,), 0, filled)
        return priorities.update(
            index, 10 ** jax.random.uniform(key, (1000,), minval=-6, maxval=6)
        ), 0

    start = Priorities.create(jnp.arange(rows) < filled, alpha=1)
    priorities, _ = jax.lax.scan(write, start, jax.random.split(KEY, 1000))
    # Shrinking every priority would expose whatever rounding the large ones had left behind.
    priorities = priorities.update(jnp.arange(filled), jnp.full(filled, 1e-6))
    assert frequencies(priorities, 1_000_000)[filled:].sum() == 0
    assert priorities.sums[-1].sum() == pytest.approx(filled * 1e-6, rel=1e-5)


def test_writes_to_one_row_and_past_the_end_leave_the_sums_true():
    priorities = Priorities.create(jnp.ones(20)).update(
        jnp.array([3, 3, 20]), jnp.array([5, 7, 99])
    )
    assert priorities.sums[-1].sum() == priorities.raw.sum()
    assert priorities.largest == 7


def test_nothing_to_draw_gives_weight_zero():
    _, probability = Priorities.create(jnp.zeros(40)).sample(KEY, 4)
    assert importance_weights(probability, 0.5).tolist() == [0] * 4


@pytest.mark.long
def test_vmap_and_grad():
    def first_probability(raw):
        return Priorities.create(raw).update(jnp.array([1]), raw[:1]).sample(KEY, 1)[1][0]

    assert jax.vmap(first_probability)(jnp.array([[1.0, 9], [4, 9]])).tolist() == [0.5, 0.5]
    assert jnp.isfinite(jax.grad(first_probability)(jnp.array([1.0, 0, 0, 2]))).all()
    slope = jax.grad(lambda beta: importance_weights(jnp.array([0.1, 0.2, 0]), beta).sum())(1.0)
    assert slope == pytest.approx(0.5 * np.log(0.5))


def test_a_column_is_an_error():
    with pytest.raises(AssertionError):
        Priorities.create(jnp.ones(4)).update(jnp.arange(2), jnp.ones((2, 1)))
    with pytest.raises(AssertionError):
        importance_weights(jnp.ones((2, 1)), 1)
