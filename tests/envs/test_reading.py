"""Spaces and frames, as people really declare them."""

import functools
import math
import shutil
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation
from hypothesis import given, strategies

import purerl
from purerl import InputError, envs
from purerl.envs.base import as_picture
from purerl.envs.spaces import describe, spec_from_spaces
from purerl.health.preflight import preflight_check
from purerl.report.plots import plot_observations
from purerl.store.trees import spec_from_json, spec_to_json
from tests.counters import Counter
from tests.helpers import KEY, play, tiny
from tests.shaped import Shaped


@pytest.mark.parametrize(
    ("shape", "image"),
    [
        ((4, 64, 48, 3), "64×48 image of 12"),
        ((4, 3, 64, 48), "64×48 image of 12"),
        ((64, 48, 3, 4), "64×48 image of 12"),
        ((4, 84, 84, 1), "84×84 image of 4"),
        ((7, 7, 20), "7×7 image of 20"),
        ((20, 7, 7), "7×7 image of 20"),
        ((3, 40, 60), "40×60 image of 3"),
    ],
)
def test_an_images_channels_are_found_wherever_they_are(shape, image):
    spec = envs.make(functools.partial(Shaped, shape)).spec
    assert image in describe(spec)
    params = jax.eval_shape(lambda: purerl.PPO().init(KEY, spec).params)
    first = min((p.shape for p in jax.tree.leaves(params) if p.ndim == 4), key=lambda s: -s[0])
    assert first[2] == int(image.split()[-1])
    assert plot_observations({0: np.zeros(shape, np.uint8)}, spec).axes


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "shape", "value"),
    [("stack", (2, 6, 6, 3), -0.5708573), ("board", (6, 6, 9), 0.00908801)],
)
def test_what_was_stored_keeps_the_network_that_it_was_trained_with(name, shape, value):
    shutil.unpack_archive(Path(__file__).parents[1] / "store" / "format-1-shapes.zip")
    obs = (np.arange(math.prod(shape)) % 256).reshape(1, *shape)
    run = purerl.load(name)
    np.testing.assert_allclose(run.values(obs), [value], rtol=1e-4)
    assert run.state.spec != envs.make(functools.partial(Shaped, shape)).spec
    assert purerl.resume(name, steps=99, progress=False).state.spec == run.state.spec
    assert purerl.load(purerl.load(name).export("policy.npz")).evaluate(1)["episodes"] == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("env", "words"),
    [
        (lambda: Shaped((40, 40, 3), "float32"), "look like pixels from 0 to 255"),
        (lambda: Shaped((3,), "int64", 10**7), "so large"),
        (
            lambda: TransformAction(Shaped(), lambda a: a[0] > 0, spaces.Box(-1e6, 1e6)),
            "may be meant as unbounded",
        ),
    ],
)
def test_a_likely_misreading_is_a_finding_before_training(env, words):
    assert words in str(purerl.check.env(env, raises=False))
    with pytest.warns(UserWarning, match=rf"{words}.*\[wild-scale\]"):
        tiny(env, purerl.Run, agent={"normalize_obs": False}).close()


def test_envpools_grids_and_a_picture_of_floats_are_named_too():
    def said(env, normalized=False):
        return " ".join(preflight_check(envs.make(env, uint8="pixels"), normalized, True)[0])

    assert "obs['image']" in said("MiniGrid-Empty-5x5-v0")
    assert not said("MiniGrid-Empty-5x5-v0", normalized=True)
    assert "not convolved" in said(lambda: Shaped((40, 40), "float32", 1))
    assert not said(lambda: Shaped((40, 40, 3)))


@pytest.mark.long
def test_one_line_says_what_was_understood(capsys):
    tiny(lambda: Shaped((2, 8, 8, 3)), progress=True)
    assert (
        "Observations: (2, 8, 8, 3) as a 8×8 image of 6 channels, divided by 255; actions: one of "
        "2; network: SmallCNN torso, 3,203 parameters"
    ) in capsys.readouterr().out.splitlines()


def test_the_largest_float_is_no_bound():
    most = np.finfo(np.float32).max
    spec = spec_from_spaces("", spaces.Discrete(2), spaces.Box(-most, most, (1,)))
    assert spec.to_env(np.array([[0.5]])) == 0.5


def test_a_dicts_keys_may_come_in_another_order():
    def make(*keys):
        space = spaces.Dict([(key, spaces.Box(-9, 9, (1,))) for key in keys])
        change = lambda obs: {"count": obs[:1], "noise": obs[1:]}  # noqa: E731
        return envs.make(lambda: gymnasium.wrappers.TransformObservation(Counter(), change, space))

    first, second = make("count", "noise"), make("noise", "count")
    second.adopt_spec(first.spec)
    np.testing.assert_array_equal(play(first, 3).obs, play(second, 3).obs)
    with pytest.raises(InputError, match=r"obs\['count'\] 1 number; actions.*trained on"):
        make("count").adopt_spec(first.spec)


@pytest.mark.parametrize(
    "frame",
    [
        np.full((8, 9, 3), 0.8),
        np.full((8, 9, 3), 204.0),
        np.full((8, 9), 204),
        np.full((3, 8, 9), 0.8, np.float32),
        np.full((8, 9, 4), 204, np.uint8),
        [np.zeros((8, 9, 1)), np.full((8, 9, 1), 0.8)],
    ],
)
def test_frames_become_the_picture_that_they_show(frame):
    picture = as_picture(frame, "")
    assert (picture.shape, picture.dtype, {*picture.flat}) == ((8, 9, 3), np.uint8, {204})


@pytest.mark.parametrize("frame", [None, "text", np.full((8, 9, 3), -1.0), np.full((8, 9), 4000)])
def test_frames_that_are_no_picture_are_refused(frame):
    with pytest.raises(InputError, match="Mine cannot be drawn"):
        as_picture(frame, "Mine")


SHAPES = strategies.lists(strategies.sampled_from([1, 2, 3, 6, 9]), max_size=4).map(tuple)
LEAVES = strategies.one_of(
    strategies.builds(spaces.Discrete, strategies.integers(1, 4), start=strategies.integers(-2, 2)),
    strategies.builds(spaces.MultiDiscrete, strategies.sampled_from([[2, 3], [[2], [4]]])),
    strategies.builds(spaces.MultiBinary, strategies.sampled_from([3, [2, 2]])),
    strategies.builds(
        lambda shape, dtype, high: spaces.Box(0, high, shape, dtype),
        SHAPES,
        strategies.sampled_from([np.uint8, np.int64, np.float16, np.float32, np.float64]),
        strategies.sampled_from([1, 255]),
    ),
    strategies.just(spaces.Text(3)),
)
SPACES = strategies.recursive(
    LEAVES,
    lambda inner: (
        strategies.lists(inner, max_size=3).map(spaces.Tuple)
        | strategies.dictionaries(strategies.sampled_from("abc"), inner, max_size=3).map(
            spaces.Dict
        )
    ),
    max_leaves=4,
)


def flat(space, obs):
    """Gymnasium's own flattening, with pixels inside a Dict or a Tuple scaled."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return np.concatenate([[], *(flat(part, obs[key]) for key, part in parts)])
    pixels = isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255
    return spaces.flatten(space, obs).astype(float) / (255 if pixels else 1)


@given(SPACES, LEAVES)
def test_any_spaces_give_the_right_numbers_or_a_message(observation_space, action_space):
    seen = []

    class Any(gymnasium.Env):
        def reset(self, *, seed=None, options=None):
            return self.step(None)[0], {}

        def step(self, action):
            assert action is None or self.action_space.contains(action)
            seen.append(self.observation_space.sample())
            return seen[-1], 0.0, False, False, {}

    Any.observation_space, Any.action_space = observation_space, action_space
    try:
        env = envs.make(Any)
    except InputError as error:
        message = str(error)
    else:
        obs = play(env, 2).obs.reshape(3, -1) / (255 if env.spec.obs_dtype == "uint8" else 1)
        np.testing.assert_allclose(obs, [flat(observation_space, each) for each in seen], 1e-5)
        assert spec_from_json(spec_to_json(env.spec)) == env.spec
        assert jax.eval_shape(lambda: purerl.A2C(widths=[2]).init(KEY, env.spec)).spec == env.spec
        return
    assert "Text" in message or "empty observations" in message


@pytest.mark.parametrize(
    ("env", "choice", "largest"),
    [
        (lambda: Shaped((7, 7, 3), most=10), "auto", 10),
        (lambda: Shaped((7, 7), most=10), "auto", 10),
        ("MiniGrid-Empty-5x5-v0", "auto", 10),
        (lambda: Shaped((7, 7, 3)), "codes", 255),
    ],
)
def test_cell_codes_are_not_divided_by_255_and_stay_an_image(env, choice, largest):
    made = envs.make(env, uint8=choice)
    assert made.spec.has_images
    assert not any(part.pixels for part in made.spec.layout if part.is_image)
    assert 1 < play(made, 8).obs.max() <= largest
    assert any(part.pixels for part in envs.make(env, uint8="pixels").spec.layout)


def test_a_dark_picture_that_brightens_is_not_read_as_codes_for_long():
    def dawn():
        levels = iter([10] * 40 + [250] * 40)
        return TransformObservation(Shaped((7, 7, 3)), lambda x: 0 * x + next(levels), None)

    with pytest.raises(purerl.RunError, match=r"now reaches 250\. Set uint8=pixels"):
        play(envs.make(dawn), 60)
    assert play(envs.make(dawn, uint8="pixels"), 60).obs.max() == 250
