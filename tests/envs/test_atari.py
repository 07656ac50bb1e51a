"""Atari's frames and rewards, and the frames that stored runs keep."""

import shutil
from pathlib import Path

import ale_py
import gymnasium
import numpy as np
import pytest

import purerl
from purerl import InputError, envs
from purerl.config import yaml_io
from purerl.config.resolve import resolve, with_env
from tests.helpers import play

gymnasium.register_envs(ale_py)
NO_NOOPS = {"noop_max": 1}
STORED = Path(__file__).parent.parent / "store" / "format-1-atari.zip"


@pytest.mark.parametrize("simulator", ["envpool", "ale"])
def test_frames_are_those_of_gymnasiums_preprocessing(simulator):
    actions = np.random.default_rng(0).integers(4, size=(100, 1))
    plain = gymnasium.make("BreakoutNoFrameskip-v4")
    wrapped = gymnasium.wrappers.AtariPreprocessing(plain, noop_max=0)
    wrapped.reset(seed=0)
    plain.step(0)  # purerl's games start with at least one no-op
    expected = np.stack([wrapped.step(action)[0] for action in actions[:, 0]])

    def difference(**resize):
        env, rest = (
            envs.make("Breakout-v5", simulator=simulator, options=NO_NOOPS, **resize),
            iter(actions),
        )
        frames = play(env, len(actions), lambda _: next(rest)).obs[1:, 0, -1]
        return np.abs(frames.astype(int) - expected).max()

    assert difference() <= 1
    assert difference(atari_resize="bilinear") > 20


@pytest.mark.parametrize("simulator", ["envpool", "ale"])
def test_rewards_are_clipped_for_learning_unless_raw_ones_are_asked_for(simulator):
    clipped, raw = (
        play(envs.make("SpaceInvaders-v5", simulator=simulator, atari_rewards=rewards), 150)
        for rewards in (None, "raw")
    )
    assert raw.reward.max() >= 5
    np.testing.assert_array_equal(raw.reward, clipped.raw_reward)
    np.testing.assert_array_equal(raw.reward.clip(-1, 1), clipped.reward)


@pytest.mark.parametrize(
    ("env", "arguments", "words"),
    [
        ("CartPole-v1", {"atari_rewards": "raw"}, "atari_rewards is for Atari"),
        ("Pong-v5", {"atari_resize": "areas"}, "Did you mean 'area'"),
        ("Pong-v5", {"atari_rewards": "raw", "options": {"reward_clip": True}}, "reward_clip"),
        (
            "Pong-v5",
            {"atari_resize": "bilinear", "options": {"use_inter_area_resize": True}},
            "use_inter_area_resize",
        ),
    ],
)
def test_what_could_not_take_effect_is_refused(env, arguments, words):
    with pytest.raises(InputError, match=words):
        envs.make(env, **arguments)


def test_a_new_run_records_its_resize_and_only_on_atari():
    assert resolve("ppo-pong", {}).atari_resize == "area"
    assert resolve("ppo-cartpole", {}).atari_resize is None


@pytest.mark.parametrize("name", ["atari", "atari.npz"])
def test_what_was_stored_before_areas_keeps_its_pixels(name):
    shutil.unpack_archive(STORED)
    run = purerl.load(name)
    stored = np.load("frames.npy")

    def frames(config, **changes):
        with config.make_eval_env(num_envs=1, **changes) as env:
            return play(env, 0).obs[0, 0, 0].astype(int)

    config = run._config
    np.testing.assert_array_equal(frames(config), stored)
    assert np.abs(frames(config, simulator="ale") - stored).max() <= 1
    assert with_env(config, "ALE/Breakout-v5").atari_resize == "bilinear"
    assert with_env(config, envs.make("Breakout-v5")).atari_resize == "bilinear"
    assert np.abs(frames(config, atari_resize="area") - stored).max() > 20
    np.testing.assert_allclose(
        run.values(np.stack([stored] * 4)[None]), np.load("values.npy"), atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:.*learning_rate")
@pytest.mark.long
def test_a_resumed_run_keeps_its_pixels_and_cannot_change_them():
    shutil.unpack_archive(STORED)
    with pytest.raises(InputError, match="atari_resize: was 'bilinear'"):
        purerl.resume("atari", steps=16, atari_resize="area", progress=False)
    purerl.resume("atari", steps=16, progress=False)
    assert yaml_io.read(Path("atari/config.yaml"))["atari_resize"] == "bilinear"
