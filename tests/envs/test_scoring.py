"""A score is of whole episodes, in the task's own rewards, with the policy's own statistics."""

import functools

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv, FireResetEnv

import purerl
from purerl import InputError, envs
from purerl.agents.state import obs_moments
from tests.agents.test_observations import Bare
from tests.counters import Counter
from tests.helpers import play, tiny

CLIP = {"gymnasium.wrappers:ClipReward": {"max_reward": 0.25}}


class Bounded(gymnasium.RewardWrapper):
    def reward(self, reward):
        return min(reward, 1)


def paying_seven():
    return wrappers.TransformReward(Counter(), lambda reward: 7 * reward)


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.NormalizeReward,
        ClipRewardEnv,
        Bounded,
        lambda env: wrappers.ClipReward(env, 0, 0.5),
        lambda env: wrappers.TransformReward(env, np.sign),
        lambda env: wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: r / 2),
    ],
)
def test_the_agent_gets_the_wrapped_rewards_and_the_score_those_beneath(wrap):
    steps = play(envs.make(lambda: wrap(paying_seven())), 6)
    assert steps.raw_reward[:, 0].tolist() == [0, 7, 7, 7, 7, 7, 0]
    assert (steps.reward[1:6] != 7).all()


@pytest.mark.long
@pytest.mark.parametrize(
    ("env", "keys"),
    [("purerl/CartPole-v1", {}), ("CartPole-v1", {}), (Counter, {}), (Counter, {"processes": 1})],
)
def test_every_simulator_logs_and_scores_unclipped_returns(env, keys):
    run = tiny(env, wrappers=[CLIP], max_episode_steps=4, **keys)
    assert {run.summary["return_mean"], *run.history.episodes["return"]} == {4}


def breakout(wrap):
    gymnasium.register_envs(ale_py)
    return wrap(gymnasium.make("ALE/Breakout-v5", obs_type="ram", frameskip=4))


@pytest.mark.parametrize(
    "make",
    [
        lambda: breakout(lambda env: FireResetEnv(EpisodicLifeEnv(env))),
        lambda: wrappers.AtariPreprocessing(
            gymnasium.make("ALE/Breakout-v5", frameskip=1), terminal_on_life_loss=True
        ),
    ],
)
def test_a_lost_life_stops_the_bootstrap_and_not_the_episode(make):
    gymnasium.register_envs(ale_py)
    steps = play(envs.make(make), 300, lambda _: np.array([1]))
    end = steps.last[:, 0].argmax()
    assert (steps.discount[: end + 1] == 0).sum() == 5


def normalized(outer=lambda env: env):
    return outer(wrappers.NormalizeObservation(Counter(length=30)))


def clipped(env):
    return wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)


@pytest.mark.parametrize(
    "make",
    [
        normalized,
        functools.partial(
            normalized, lambda env: clipped(wrappers.DtypeObservation(env, np.float32))
        ),
    ],
)
def test_the_policy_takes_over_the_statistics_of_normalize_observation(make):
    assert play(envs.make(make), 30).obs[-1, 0, 0] == 30
    run = tiny(make, steps=620, agent={"widths": [4], "normalize_obs": False})
    policy = purerl.load(run.export("policy.npz"), env=make)
    assert policy.agent.normalize_obs
    assert obs_moments(policy.state).mean[0] == pytest.approx(
        14.5, abs=0.2
    )  # it counts from 0 to 29
    assert policy.evaluate(1)["return_mean"] == 30
    assert policy.evaluate(1, env=functools.partial(Counter, 30))["return_mean"] == 30


def test_statistics_that_cannot_be_kept_are_refused_and_fixed_ones_are_left_alone():
    def scaled(env):
        return wrappers.TransformObservation(env, np.tanh, env.observation_space)

    with pytest.raises(InputError, match="statistics cannot be saved"):
        envs.make(functools.partial(normalized, scaled))
    with pytest.raises(InputError, match="has no normaliser"):
        purerl.Trainer(Bare(), envs.make(normalized))
    own_torso = purerl.DQN(torso=purerl.networks.MLP())
    assert purerl.Trainer(own_torso, envs.make(normalized)).agent.normalize_obs
    frozen = normalized()
    frozen.update_running_mean, frozen.obs_rms.mean[0] = False, 10
    assert play(envs.make(frozen), 1).obs[1, 0, 0] == pytest.approx(-9)


@pytest.mark.parametrize("illegal", [-np.inf, -1e9])
def test_a_mask_that_is_added_to_logits_is_refused(illegal):
    class Doors(Counter):
        def action_masks(self):
            return np.array([0, illegal])

    with pytest.raises(InputError, match="added to logits"):
        envs.make(Doors, action_mask=True)
