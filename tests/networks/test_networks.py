import dataclasses
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import InputError, Spec
from purerl._accel import convolution
from purerl.agents.base import algorithms
from purerl.networks import MLP, Conv, ImpalaCNN, NatureCNN, QNetwork, SmallCNN, layers, orthogonal
from purerl.networks.torsos import build_torso
from tests.helpers import KEY


@pytest.mark.parametrize("form", [convolution.as_convolution, convolution.as_matmul])
@pytest.mark.parametrize(("size", "stride"), [(8, 4), (4, 2), (3, 1), (3, 2)])
def test_each_form_is_the_plain_convolution(form, size, stride):
    random = np.random.default_rng(0)
    x, kernel = random.normal(size=(2, 19, 22, 3)), random.normal(size=(size, size, 3, 5))
    plain = nn.Conv(5, (size, size), stride, padding="VALID", use_bias=False)

    def results(function):
        gradient = jax.grad(lambda x, kernel: jnp.square(function(x, kernel)).mean(), (0, 1))
        return jax.jit(lambda *both: (function(*both), *gradient(*both)))(x, kernel)

    with jax.default_matmul_precision("highest"):
        expected = results(lambda x, kernel: plain.apply({"params": {"kernel": kernel}}, x))
        found = results(lambda x, kernel: form(x, kernel, stride))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_conv_has_the_parameters_of_flax():
    x = jax.random.normal(KEY, (1, 8, 8, 2))
    plain = nn.Conv(3, (4, 4), 2, padding="VALID", bias_init=nn.initializers.ones)
    y, params = plain.init_with_output(KEY, x)
    np.testing.assert_allclose(Conv(3, 4, 2).apply(params, x), y, atol=1e-2)


def test_the_compact_torso_sees_older_frames_as_differences_from_the_newest():
    frames = np.random.default_rng(0).integers(256, size=(3, 12, 12, 4), dtype=np.uint8)
    y, params = jax.jit(layers.MotionConv(8, 4, 4).init_with_output)(KEY, frames)
    seen = frames / np.float32(255)
    seen[..., :3] = 12 * (seen[..., :3] - seen[..., 3:])
    plain = nn.Conv(8, (4, 4), 4, padding="VALID", precision="highest")
    np.testing.assert_allclose(y, plain.apply(params, seen), atol=1e-4)


@pytest.mark.parametrize(("shape", "frames"), [((4, 84, 84), 4), ((84, 84, 3), 1)])
def test_the_compact_torso_takes_differences_of_frames_but_not_of_colours(shape, frames):
    spec = Spec.with_choices(2, obs_shape=shape, obs_dtype="uint8", frames=frames)
    torso = build_torso("compact", spec, None, None)
    params = jax.eval_shape(torso.init, KEY, spec.blank_obs())["params"]
    assert ("MotionConv_0" in params) == (frames > 1)
    assert params["MLP_0"]["Dense_0"]["kernel"].shape == (7 * 7 * 32, 256)
    assert "LayerNorm_0" in params["MLP_0"]


@pytest.mark.parametrize("name", ["a2c", "a3c", "dqn", "ppo", "pqn", "rainbow", "sac"])
def test_every_agent_without_a_memory_takes_the_compact_torso(name):
    spec = Spec.with_choices(3, obs_shape=(4, 84, 84), obs_dtype="uint8", frames=4)
    if name == "sac":
        spec = dataclasses.replace(spec, discrete=False, action_shape=(1,))
    agent = algorithms()[name](torso="compact")
    params = jax.eval_shape(lambda: agent.init(KEY, spec)).params
    assert (3, 3, 32, 32) in [leaf.shape for leaf in jax.tree.leaves(params)]


@pytest.mark.parametrize("shape", [(4, 84, 84), (84, 84, 4)])
def test_natures_network_has_the_papers_size_in_either_layout(shape):
    params = jax.eval_shape(QNetwork(NatureCNN(), 4).init, KEY, jnp.zeros((1, *shape), jnp.uint8))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 1_686_180


def test_orthogonal_weights_are_flaxs_and_are_never_decomposed_in_a_batch_on_a_cpu():
    keys = jax.random.split(KEY, 5)
    with jax.default_device(jax.devices("cpu")[0]):
        many = jax.jit(jax.vmap(lambda key: orthogonal(2)(key, (4, 4))))
        np.testing.assert_allclose(
            many(keys)[3], nn.initializers.orthogonal(2)(keys[3], (4, 4)), atol=1e-6
        )
        calls = [line for line in many.lower(keys).as_text().splitlines() if "lapack" in line]
    assert calls
    assert not [line for line in calls if "5x4x4" in line]


def test_pixels_are_scaled_and_other_numbers_are_not():
    assert MLP(()).apply({}, jnp.uint8([[255]])) == 1
    assert MLP(()).apply({}, jnp.float32([[255]])) == 255


def test_dueling_values_average_to_the_state_value():
    obs = jnp.array([[1.0, 2.0]])
    q, params = QNetwork(MLP(()), 3, dueling=True).init_with_output(KEY, obs)
    assert q.mean() == pytest.approx((obs @ params["params"]["value"]["kernel"]).item(), abs=1e-3)


@pytest.mark.parametrize(
    ("shape", "dtype", "kind"),
    [
        ((4, 4, 3), "uint8", MLP),
        ((40, 40), "float32", MLP),
        ((10, 10, 10), "float32", SmallCNN),
        ((3, 35, 90), "uint8", SmallCNN),
        ((36, 36), "uint8", NatureCNN),
        ((64, 64, 3), "float32", NatureCNN),
        ((1080, 1920, 3), "uint8", NatureCNN),
        ((40, 2000, 1), "uint8", NatureCNN),
    ],
)
def test_an_image_of_any_size_gets_a_torso_of_a_sensible_size(shape, dtype, kind):
    torso = build_torso("auto", Spec.with_choices(2, obs_shape=shape, obs_dtype=dtype), None, None)
    params = jax.eval_shape(torso.init, KEY, jax.ShapeDtypeStruct((1, *shape), dtype))
    assert type(torso) is kind
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) < 15e6


def test_a_torso_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match="at least 36×36"):
        NatureCNN().init(KEY, jnp.zeros((1, 10, 10, 3)))


def test_impalas_network_has_fifteen_convolutions_and_skips_over_twelve():
    obs = jax.random.uniform(KEY, (1, 9, 9, 1))
    params = jax.eval_shape(ImpalaCNN().init, KEY, jnp.zeros((1, 4, 84, 84)))["params"]
    assert len(params) == 15 + 1
    assert params["MLP_0"]["Dense_0"]["kernel"].shape == (11 * 11 * 32, 256)

    shapes = jax.eval_shape(ImpalaCNN(()).init, KEY, obs)
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    for name in ("Conv_0", "Conv_5", "Conv_10"):
        params["params"][name]["kernel"][1, 1, 0, 0] = 1
    assert jax.jit(ImpalaCNN(()).apply)(params, obs).max() == obs.max()


@pytest.mark.parametrize("name", ["dqn", "ppo", "pqn", "rainbow"])
def test_bfloat16_computes_in_it_and_keeps_parameters_and_values_in_float32(name):
    spec = Spec.with_choices(3, obs_shape=(2, 36, 36), obs_dtype="uint8", frames=2)
    obs = np.random.default_rng(0).integers(256, size=(4, *spec.obs_shape), dtype=np.uint8)
    agent = algorithms()[name](widths=[16], compute_dtype="bfloat16")
    state = jax.jit(agent.init, static_argnums=1)(KEY, spec)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.params)} == {"float32"}
    lowered = jax.jit(agent.values).lower(state, obs)
    products = re.findall(
        r"(?:dot_general|purerl_matmul).*-> \(?tensor<[\dx]*(\w+)>", lowered.as_text()
    )
    assert products[:4] == ["bf16"] * 4  # the convolutions and the hidden layer
    assert products[-1] == "f32"
    exact = jax.jit(agent.replace(compute_dtype="float32").values)(state, obs)
    values = lowered.compile()(state, obs)
    assert values.dtype == np.float32
    np.testing.assert_allclose(values, exact, atol=0.05 * np.abs(exact).max() + 1e-3)


def test_bfloat16_is_refused_for_a_module_that_it_could_not_reach():
    with pytest.raises(InputError, match="compute_dtype: is for the built-in torsos"):
        algorithms()["dqn"](torso=MLP(), compute_dtype="bfloat16")
