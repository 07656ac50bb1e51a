"""The real simulators, and the facts about envpool that the adapter relies on."""

import jax
import numpy as np
import pytest

from purerl import InputError, envs
from tests.helpers import KEY, play


@pytest.fixture(scope="module")
def breakout():
    return play(envs.make("BreakoutNoFrameskip-v4", 2), 600)


def test_atari_stacks_shift_within_a_game_and_restart_after_it(breakout):
    obs, within = breakout.obs, ~breakout.last[:-1]
    assert obs.shape[2:] == (4, 84, 84)
    assert (~within).any()
    np.testing.assert_array_equal(obs[1:, :, :-1][within], obs[:-1, :, 1:][within])
    assert (obs[1:][~within] == obs[1:][~within][:, :1]).all()


def test_nature_signals_each_lost_life_without_ending_the_game(breakout):
    for last, discount in zip(breakout.last.T, breakout.discount.T, strict=True):
        end = last.argmax()
        assert (discount[: end + 1] == 0).sum() == 5
        assert (discount[end], discount[end + 1]) == (0, 1)


def test_machado_has_no_life_signal():
    steps = play(envs.make("ALE/Breakout-v5"), 500)
    assert steps.last.any()
    np.testing.assert_array_equal(steps.discount == 0, steps.last)


def test_fire_is_not_pressed_and_a_time_limit_keeps_its_discount():
    steps = play(envs.make("Breakout-v5", max_episode_steps=80), 80, lambda _: np.zeros(1, int))
    assert (steps.discount == 1).all()
    assert steps.last[:, 0].tolist() == [False] * 80 + [True]


def test_rewards_are_clipped_for_learning_only():
    steps = play(envs.make("SpaceInvaders-v5"), 300)
    assert steps.raw_reward.max() >= 5
    np.testing.assert_array_equal(steps.reward, np.sign(steps.raw_reward))


def test_no_ops_of_zero_never_reach_envpool():
    with pytest.raises(InputError, match="noop_max"):
        envs.make("Pong-v5", options={"noop_max": 0})


def test_mujocos_float64_stays_out_of_the_xla_interface():
    env = envs.make("HalfCheetah-v4", 2)
    assert not env.cheap
    action = np.full((2, 6), 0.5, np.float32)
    _, timestep = jax.jit(env.step)(env.reset(KEY)[0], action)
    assert timestep.obs.dtype == np.float32
    np.testing.assert_array_equal(timestep.obs, play(env, 1, lambda _: action).obs[1])


def test_a_reset_of_dm_control_has_no_reward():
    env = envs.make("WalkerWalk-v1", 8, max_episode_steps=2)
    state, timestep = env.reset(KEY)
    rewards = [timestep.reward]
    for _ in range(6):
        state, timestep = env.step(state, np.zeros((8, 6), np.float32))
        rewards.append(timestep.reward)
    assert [bool(np.any(each)) for each in rewards] == [False, True, True] * 2 + [False]


def test_a_wrapper_goes_around_envpool_for_an_id_that_gymnasium_has_retired():
    env = envs.make("Swimmer-v3", wrappers=["purerl.envs:TimeFeature"])
    assert env.spec.obs_shape == (9,)
