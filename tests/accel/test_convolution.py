"""The CPU's convolution kernels, against XLA's own convolution."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl._accel import convolution
from purerl._accel.cpu import ffi
from purerl._accel.cpu.builder import Tile
from purerl.networks import Conv, NatureCNN
from tests.helpers import KEY


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def ours(x, kernel, stride=2):
    return convolution.with_kernels(x, kernel, stride)


def xlas(x, kernel, stride=2):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x.astype(jnp.float32), kernel, (stride, stride), "VALID", dimension_numbers=layout
    )


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def agree(transform, *arguments):
    found, expected = (jax.jit(transform(form))(*arguments) for form in (ours, xlas))
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5 * np.abs(b).max())


def with_gradients(stride=2, of=(0, 1)):
    def transform(form):
        def loss(x, kernel):
            return jnp.square(form(x, kernel, stride)).sum()

        return lambda x, kernel: (form(x, kernel, stride), jax.grad(loss, of)(x, kernel))

    return transform


@pytest.mark.parametrize(
    ("images", "size", "stride", "features"),
    [
        ((3, 20, 20, 32), 4, 2, 64),
        ((11, 9, 12, 3), 3, 2, 8),  # rows that no patch covers, and parts of unequal size
        ((1, 5, 5, 1), 5, 1, 24),  # a single patch
        ((150, 4, 7, 2), 1, 3, 16),  # more than the least number of parts
    ],
)
def test_values_and_both_gradients(images, size, stride, features):
    agree(with_gradients(stride), normal(*images), normal(size, size, images[-1], features))


@pytest.mark.parametrize("shape", [(5, 19, 23, 3), (2, 3, 3, 1)])
def test_pixels_are_read_as_bytes(shape):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    agree(with_gradients(of=1), pixels, normal(3, 3, shape[-1], 16))


def test_the_tiles_of_wider_registers_give_the_same(monkeypatch):
    monkeypatch.setattr(ffi, "_features", lambda: {"avx512f": True})
    tiles = {columns: ffi.tile_for(columns) for columns in (128, 96)}
    assert tiles == {128: Tile(6, 64), 96: Tile(10, 32)}
    monkeypatch.undo()
    monkeypatch.setattr(ffi, "tile_for", tiles.get)
    agree(with_gradients(), normal(2, 11, 13, 32), normal(3, 3, 32, 128))


X, KERNEL = normal(2, 7, 6, 4), normal(2, 2, 4, 8)


@pytest.mark.parametrize("axes", [(1, None), (None, 4), (1, 4)])
def test_under_vmap(axes):
    x = X if axes[0] is None else normal(2, 3, 7, 6, 4)
    kernel = KERNEL if axes[1] is None else normal(2, 2, 4, 8, 3)
    agree(lambda form: jax.vmap(with_gradients()(form), axes), x, kernel)


def test_forward_mode_and_second_derivatives():
    def second(form):
        def penalty(x, kernel):
            slope = jax.grad(lambda x: jnp.sin(form(x, kernel)).sum())(x)
            return jnp.square(slope).sum()

        return lambda *both: (jax.jvp(form, both, both), jax.grad(penalty, (0, 1))(*both))

    agree(second, X, KERNEL)


def test_without_jit_and_from_many_threads_the_bits_are_the_same():
    x, kernel = normal(40, 7, 6, 4), KERNEL
    compiled = jax.jit(with_gradients()(ours))
    first = jax.device_get(compiled(x, kernel))
    np.testing.assert_array_equal(ours(x, kernel), first[0])
    with jax.disable_jit():
        np.testing.assert_array_equal(ours(x, kernel), first[0])
    with ThreadPoolExecutor(6) as threads:
        for result in threads.map(lambda _: jax.device_get(compiled(x, kernel)), range(300)):
            chex.assert_trees_all_equal(result, first)


def test_an_exported_program_needs_no_kernel():
    function = jax.jit(with_gradients()(ours))
    exported = jax.export.export(function, platforms=["cpu"])(X, KERNEL)
    assert "purerl_convolution" in function.lower(X, KERNEL).as_text()
    assert "purerl_convolution" not in exported.mlir_module()
    chex.assert_trees_all_close(exported.call(X, KERNEL), function(X, KERNEL), atol=1e-3)


def test_natures_network_takes_the_kernels_and_what_they_do_not_suit_takes_xla():
    def calls(network, x):
        gradient = jax.jit(jax.grad(lambda params, x: network.apply(params, x).sum()))
        text = gradient.lower(jax.eval_shape(network.init, KEY, x), x).as_text()
        return len(set(re.findall(r"purerl_convolution\w+", text)))

    assert calls(NatureCNN(), np.zeros((2, 4, 84, 84), np.uint8)) == 3 + 3 + 2
    assert calls(Conv(5, 2), X) == calls(Conv(8, 2), X.astype(np.float16)) == 0


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_offsets_are_those_of_xlas_header():
    lines = [
        f"static_assert(offsetof(XLA_FFI_{name.replace('.', ', ', 1)}) == {offset});"
        for name, offset in ffi.OFFSETS.items()
    ]
    lines.append(
        f"static_assert(sizeof(XLA_FFI_CallFrame) == {ffi.OFFSETS['CallFrame.future'] + 8});"
    )
    Path("offsets.cc").write_text("\n".join(['#include "xla/ffi/api/c_api.h"', *lines]))
    command = ["c++", "-fsyntax-only", "-std=c++17", "-I", jax.ffi.include_dir(), "offsets.cc"]
    result = subprocess.run(command, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
