"""The torsos of SimbaV2 and of Beyond the Rainbow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purerl
from purerl.config.resolve import resolve
from purerl.networks import Simba, SpectralImpalaCNN
from purerl.networks.layers import SpectralConv, pool_to
from tests.agents.test_td3 import BOX, batch_of
from tests.helpers import KEY, SPEC


def test_simba_embeds_on_a_sphere_and_moves_half_way_to_its_blocks_output():
    network, obs = Simba((2,)), jnp.array([[4.0]])
    params = network.init(KEY, obs)["params"]
    up = np.array([[0, 1], [-1, 0]], np.float32).repeat(4, axis=1)
    for number, kernel in enumerate([np.eye(2), up, np.tile([[0.0, 1.0]], (8, 1))]):
        params[f"_UnitDense_{number}"]["unit_kernel"] = jnp.asarray(kernel, jnp.float32)
    half_way = (np.array([4, 3]) / 5 + [0, 1]) / 2  # 3 is the constant beside the observation
    wanted = 2**0.5 * half_way / np.linalg.norm(half_way)
    np.testing.assert_allclose(network.apply({"params": params}, obs)[0], wanted, rtol=1e-5)
    with pytest.raises(purerl.InputError, match="equal widths"):
        Simba((2, 3)).init(KEY, obs)


@pytest.mark.long
def test_an_update_moves_simbas_kernels_along_the_sphere():
    agent = purerl.SAC(torso="simba", widths=[4], learning_rate=0.3)
    state = agent.init(KEY, BOX)
    new, _ = jax.jit(agent.update)(state, batch_of(8)._replace(obs=jnp.ones((8, 1))))
    pairs = zip(jax.tree.leaves_with_path(new.params), jax.tree.leaves(state.params), strict=True)
    kernels = [(x, old) for (path, x), old in pairs if "unit_kernel" in str(path)]
    assert len(kernels) == 3 * 3
    for kernel, old in kernels:
        np.testing.assert_allclose(np.linalg.norm(kernel, axis=0), 1, rtol=1e-5)
        assert np.abs(kernel - old).max() > 0.01


def test_a_spectral_kernel_has_norm_1_and_its_scale_has_no_gradient():
    layer = SpectralConv(32, 3)
    kernel = layer.init(KEY, jnp.zeros((1, 3, 3, 32)))["params"]["kernel"]
    norm = np.linalg.norm(layer.effective_kernel(7 * kernel).reshape(-1, 32), 2)
    assert norm == pytest.approx(1, abs=0.02)
    slope = jax.grad(lambda scale: layer.effective_kernel(scale * kernel).sum())(1.0)
    assert slope == pytest.approx(0, abs=1e-3)


def test_pooling_takes_the_windows_of_an_adaptive_pool():
    x = jnp.arange(11.0).reshape(1, 11, 1, 1)
    assert pool_to(x, 6).ravel().tolist() == [1, 3, 5, 7, 9, 10]
    assert (-pool_to(-x, 6)).ravel().tolist() == [0, 1, 3, 5, 7, 9]


def test_the_preset_of_beyond_the_rainbow_has_the_papers_sizes():
    config = resolve("btr-breakout", {})
    spec = purerl.Spec.with_choices(18, obs_shape=(4, 84, 84), obs_dtype="uint8")
    assert isinstance(config.agent.make_torso(spec), SpectralImpalaCNN)
    params = jax.eval_shape(lambda: config.agent.init(KEY, spec)).params["params"]
    sizes = {name: sum(x.size for x in jax.tree.leaves(part)) for name, part in params.items()}
    stages = (4, 32), (32, 64), (64, 64)
    assert sizes["torso"] == sum(9 * a * b + b + 4 * (9 * b * b + b) for a, b in stages)
    assert params["embedding"]["kernel"].shape == (64, 6 * 6 * 64)
    assert params["NoisyDense_0"]["kernel_sigma"].shape == (6 * 6 * 64, 512)
    assert config.agent.target_period * config.agent.updates_per_step == 500


@pytest.mark.parametrize("kind", [purerl.IQN, purerl.Rainbow])
def test_simba_keeps_every_block_before_a_head_with_streams(kind):
    state = jax.eval_shape(lambda: kind(torso="simba", widths=[4, 4]).init(KEY, SPEC))
    assert str(state.params).count("unit_kernel") == 1 + 2 * 2
