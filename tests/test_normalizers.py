import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from purerl.normalizers import Moments, standardize

rows = st.lists(st.tuples(st.floats(-100, 100, width=32), st.booleans()), min_size=4, max_size=4)


@given(st.lists(rows, min_size=1, max_size=5))
def test_running_moments_are_those_of_all_valid_rows(batches):
    moments = Moments.create()
    for batch in batches:
        values, valid = map(np.array, zip(*batch, strict=True))
        moments = jax.jit(Moments.update)(moments, np.where(valid, values, np.nan), valid)
    seen = [value for batch in batches for value, valid in batch if valid]
    expected = (np.mean(seen), np.var(seen), len(seen)) if seen else (0, 1, 0)
    np.testing.assert_allclose(moments, expected, rtol=1e-4, atol=1e-3)


def test_moments_are_pooled_over_a_device_axis():
    values = jnp.array([[1.0, 2.0], [6.0, 99.0]])
    pooled = jax.vmap(lambda x: Moments.of(x, x < 50, "devices"), axis_name="devices")(values)
    np.testing.assert_allclose(pooled.var, np.var([1, 2, 6]), rtol=1e-6)


def test_outliers_are_clipped():
    assert Moments.create().update(jnp.array([1.0, 3.0])).normalize(
        jnp.array([3, 1e6])
    ).tolist() == [1, 10]


@pytest.mark.parametrize(
    ("values", "valid", "expected"),
    [
        ([1, 2, 3, 99], [1, 1, 1, 0], [-1, 0, 1]),
        ([7], [1], [7]),
        ([0.1] * 7, [1] * 7, [0] * 7),
        ([5], [0], [5]),
    ],
)
def test_standardizing_never_gives_nan(values, valid, expected):
    result = standardize(jnp.float32(values), jnp.array(valid, bool))
    np.testing.assert_allclose(result[: len(expected)], expected, atol=1e-6)
