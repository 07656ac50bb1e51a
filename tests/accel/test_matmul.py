"""The CPU's matrix product, against NumPy's."""

import itertools
from unittest import mock

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl._accel.cpu import ffi
from purerl._accel.cpu import matmul as kernel
from purerl._accel.cpu.builder import Tile
from purerl._accel.dense import affine, matmul
from purerl.networks import MLP
from tests.accel.test_convolution import _on_the_cpu, normal  # noqa: F401
from tests.helpers import KEY

# Rows, depth and columns: around each size of vector, panel and block, and one that threads share.
SHAPES = [
    *((1, 300, 33), (3, 7, 64), (70, 33, 1), (9, 300, 4), (40, 64, 8), (13, 9, 17), (20, 70, 16)),
    *((21, 5000, 2), (290, 261, 130)),
]


def thinned(density, *shape):
    return normal(*shape) * (np.random.default_rng(1).random(shape) < density)


def multiply(a, b, flags=(False, False)):
    a, b = (x.swapaxes(1, 2).copy() if flip else x for x, flip in zip((a, b), flags, strict=True))
    return np.asarray(jax.jit(lambda a, b: kernel.multiply(a, b, flags))(a, b))


@pytest.mark.parametrize("flags", list(itertools.product((False, True), repeat=2)))
@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_every_layout_whichever_operand_has_the_zeros(rows, depth, columns, flags):
    densities = (1, 1), (0.1, 1), (1, 0.1), (0, 0.5), (0.35, 1), (1, 0.3)
    a = np.stack([thinned(density, rows, depth) for density, _ in densities])
    b = np.stack([thinned(density, depth, columns) for _, density in densities])
    np.testing.assert_allclose(multiply(a, b, flags), a @ b, atol=4e-7 * max(depth, 250))


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [*SHAPES[:-2], (33, 300, 700)])
def test_each_group_gets_its_bias_and_then_the_relu(rows, depth, columns, relu):
    a, b, bias = thinned(0.3, 2, rows, depth), normal(2, depth, columns), normal(2, columns)
    a[1, 0, 0] = np.nan
    found = jax.jit(lambda *x: kernel.multiply(*x[:2], (False, False), x[2], relu))(a, b, bias)
    wanted = a @ b + bias[:, None]
    np.testing.assert_allclose(found, np.maximum(wanted, 0) if relu else wanted, atol=1e-4)


@pytest.mark.parametrize("sizes", [(290, 261, 130), (33, 300, 700)])
@pytest.mark.parametrize("densities", [(1, 1), (0.1, 1), (0.35, 1), (1, 0.1)])
def test_the_number_of_cores_changes_no_bit(sizes, densities):
    a, b = thinned(densities[0], 1, *sizes[:2]), thinned(densities[1], 1, *sizes[1:])
    results = []
    for cores in (1, 2, 7):
        with mock.patch.object(kernel, "usable_cores", lambda n=cores: range(n)):
            results.append(multiply(a, b))
    chex.assert_trees_all_equal(*results)
    np.testing.assert_allclose(results[0], a @ b, atol=1e-4)


@pytest.mark.parametrize("cores", [3, 4, 8, 16, 64])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(256, 400, 300), (128, 200, 200), (32, 512, 918), (300, 400, 70)]
)
def test_however_many_cores_share_a_layer_each_entry_gets_its_bias_once(
    monkeypatch, rows, depth, columns, cores
):
    monkeypatch.setattr(kernel, "usable_cores", lambda: range(cores))
    a, b, bias = normal(rows, depth), normal(depth, columns), normal(columns)
    found = jax.jit(lambda *operands: affine(*operands))(a, b, bias)
    np.testing.assert_allclose(found, a @ b + bias, atol=2e-4)


def test_a_nan_among_the_zeros_is_not_skipped():
    a, b = thinned(0.1, 1, 64, 256), normal(1, 256, 64)
    a[0, 5, 77] = np.nan
    assert np.isnan(multiply(a, b)[0]).any(axis=1).tolist() == [row == 5 for row in range(64)]


@pytest.mark.parametrize("widest", [16, 64])
def test_the_tiles_of_other_processors_give_the_same(monkeypatch, widest):
    monkeypatch.setattr(ffi, "tile_for", lambda columns: Tile(6, min(columns, widest)))
    monkeypatch.setattr(kernel, "NAME", f"purerl_matmul_{widest}")
    a, b = np.stack([normal(47, 130), thinned(0.3, 47, 130)]), normal(2, 130, 150)
    np.testing.assert_allclose(multiply(a, b), a @ b, atol=1e-4)


def derivatives(product):
    def penalty(a, b):
        return sum(
            jnp.square(x).sum()
            for x in jax.grad(lambda *x: jnp.sin(product(*x)).sum(), (0, 1))(a, b)
        )

    return lambda *both: (jax.jvp(product, both, both), jax.grad(penalty, (0, 1))(*both))


@pytest.mark.parametrize("axes", [None, (1, None), (None, 2), (1, 2)])
def test_derivatives_of_every_kind_and_vmap(axes):
    a, b = normal(2, 3, 9, 16) / 4, normal(16, 12, 3) / 4
    a, b = a if axes and axes[0] else a[:, 0], b if axes and axes[1] else b[..., 0]
    forms = (derivatives(product) for product in (matmul, jnp.matmul))
    found, wanted = (jax.jit(jax.vmap(form, axes) if axes else form)(a, b) for form in forms)
    chex.assert_trees_all_close(found, wanted, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("axes", [None, (0, None, None), (None, None, 0), (0, 0, 0)])
def test_a_rectified_layers_derivatives_and_vmap(axes):
    def derived(layer, *operands):
        def loss(*x):
            return jnp.sin(layer(*x)).sum()

        first = jax.grad(loss, (0, 1, 2))
        second = jax.grad(lambda *x: sum(jnp.square(g).sum() for g in first(*x)), (0, 1, 2))
        return jax.jvp(layer, operands, operands), first(*operands), second(*operands)

    operands = normal(3, 20, 16) / 4, normal(3, 16, 12) / 4, normal(3, 12)
    operands = [x if axes and axes[i] == 0 else x[0] for i, x in enumerate(operands)]
    layers = (lambda *x: affine(*x, relu=True)), lambda a, b, bias: jax.nn.relu(a @ b + bias)
    forms = (lambda *x, layer=layer: derived(layer, *x) for layer in layers)
    found, wanted = (jax.jit(jax.vmap(form, axes) if axes else form)(*operands) for form in forms)
    chex.assert_trees_all_close(found, wanted, atol=1e-3, rtol=1e-4)


def test_a_rectified_layers_own_outputs_can_be_captured_and_replaced():
    network, x = MLP((64,)), normal(32, 8)
    params = network.init(KEY, x)
    layer = params["params"]["Dense_0"]
    before = x @ layer["kernel"] + layer["bias"]

    def negate(method, args, kwargs, context):
        return method(*args, **kwargs) * (-1 if isinstance(context.module, nn.Dense) else 1)

    @jax.jit
    def outputs(x):
        with nn.intercept_methods(negate):
            negated = network.apply(params, x)
        _, found = network.apply(params, x, capture_intermediates=True)
        return negated, found["intermediates"]["Dense_0"]["__call__"][0]

    chex.assert_trees_all_close(outputs(x), (np.maximum(-before, 0), before), atol=1e-5)
    compiled = jax.jit(network.apply).lower(params, x).compile().as_text()
    assert compiled.count(f'custom_call_target="{kernel.NAME}"') == 1
    assert " maximum(" not in compiled


def test_dense_layers_take_the_kernel_unless_it_is_off_or_they_are_exported(monkeypatch):
    network, x = MLP((64, 64)), normal(32, 8)
    params = network.init(KEY, x)

    def compiled():
        return jax.jit(lambda x: network.apply(params, x))

    assert kernel.NAME in compiled().lower(x).as_text()
    exported, fast = jax.export.export(compiled(), platforms=["cpu"])(x), compiled()(x)
    monkeypatch.setenv("PURERL_DISABLE", "cpu_kernels")
    assert kernel.NAME not in compiled().lower(x).as_text() + exported.mlir_module()
    chex.assert_trees_all_close(fast, exported.call(x), compiled()(x), atol=1e-5)
