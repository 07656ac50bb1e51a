import jax
import numpy as np
import pytest
import scipy.stats

from purerl._accel.programs import Program
from purerl.jax_utils import permutation
from tests.helpers import KEY


@pytest.mark.parametrize("count", [1, 256, 1000, 2**18 + 1])
def test_a_permutation_has_every_number_once(count):
    order = jax.jit(permutation, static_argnums=1)(KEY, count)
    np.testing.assert_array_equal(np.sort(order), np.arange(count))


def test_every_order_is_equally_likely():
    orders = jax.jit(jax.vmap(lambda key: permutation(key, 4)))(jax.random.split(KEY, 24_000))
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert scipy.stats.chisquare(counts).pvalue > 0.01


def test_a_program_computes_the_same_alone_and_within_another():
    program, x = (
        Program(lambda x: jax.nn.softmax(x @ x.T)),
        np.arange(6.0).reshape(3, 2) / 9,
    )
    for found in (program(x), jax.jit(program)(x), jax.vmap(program)(x[None])[0]):
        np.testing.assert_allclose(found, scipy.special.softmax(x @ x.T, axis=-1), rtol=1e-3)
