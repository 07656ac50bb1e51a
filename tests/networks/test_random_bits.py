"""The kernel of random bits, against JAX's own."""

import chex
import jax
import pytest

from purerl import PPO, Trainer, envs
from purerl.kernels import random_bits, threefry
from tests.helpers import KEY
from tests.networks.test_kernels import _on_the_cpu  # noqa: F401


def program(shape):
    def draw(key):
        keys = jax.random.split(jax.random.fold_in(key, 3), 19)
        each = jax.vmap(lambda key: jax.random.bits(key, shape))(keys)
        return jax.random.key_data(keys), each, jax.random.normal(key, shape)

    return jax.jit(draw)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (16,), (5, 7)])
def test_every_bit_is_the_same(shape):
    with random_bits.by_kernel():
        fast = program(shape).lower(KEY)
    plain = program(shape).lower(KEY)
    assert threefry.NAME in fast.as_text()
    assert threefry.NAME not in plain.as_text()
    chex.assert_trees_all_equal(fast.compile()(KEY), plain.compile()(KEY))


def test_it_is_in_no_export_and_can_be_switched_off(monkeypatch):
    with random_bits.by_kernel():
        assert threefry.NAME not in jax.export.export(program((3,)))(KEY).mlir_module()
        monkeypatch.setenv("PURERL_DISABLE", "cpu_kernels")
        assert threefry.NAME not in program((3,)).lower(KEY).as_text()


def test_a_trainer_takes_it(monkeypatch):
    calls, hashed = [], threefry.hashed
    monkeypatch.setattr(threefry, "hashed", lambda *words: calls.append(1) or hashed(*words))
    Trainer(PPO(widths=[13]), envs.make("purerl/CartPole-v1", 1)).init(KEY)
    assert calls
