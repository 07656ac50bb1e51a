"""`normalize_obs` in subclasses that have methods of their own."""

import jax
import numpy as np
import pytest

from purerl import DQN, PPO, SAC, InputError, Trainer, envs
from purerl.agents import track_observations
from purerl.networks import MLP, QNetwork
from purerl.normalizers import Moments
from tests.agents.test_td3 import BOX
from tests.helpers import KEY


class Idle(DQN):
    def learn(self, state, replay, rollout, key):
        return state, replay, {}


class Tracking(DQN):
    def learn(self, state, replay, rollout, key):
        return track_observations(state, rollout), replay, {}


class Bare(Tracking):
    def make_network(self, spec):
        return QNetwork(MLP((4,)), 2)


class IdlePPO(PPO):
    learn = Idle.learn


ENV = envs.make("purerl/CartPole-v1", 2)


@pytest.mark.parametrize("kind", [Idle, Tracking, IdlePPO])
def test_the_normalisers_see_each_step_once_whatever_learn_does(kind):
    trainer = Trainer(kind(widths=[4], rollout_length=3), ENV)
    train = trainer.step(trainer.init(KEY), 2)[0].train
    moments = jax.tree.leaves(train.replace(opt_state=None), lambda x: isinstance(x, Moments))
    rows = [float(x.rows) for x in moments if isinstance(x, Moments)]
    assert rows == ([12, 12] if kind is IdlePPO else [12, 0])  # the last is the target network's


def test_a_network_without_a_normaliser_refuses_the_setting_and_drops_the_default():
    with pytest.raises(InputError, match=r"normalize_obs: has no effect.*make_torso"):
        Trainer(Bare(normalize_obs=True), ENV)
    assert not Trainer(Bare(), ENV).agent.normalize_obs


def test_moments_of_no_rows_leave_observations_as_they_are():
    obs = np.full((1, *BOX.obs_shape), 50, np.float32)
    plain, normalized = (SAC(widths=[4], normalize_obs=on) for on in (False, True))
    found, wanted = (agent.values(agent.init(KEY, BOX), obs) for agent in (normalized, plain))
    np.testing.assert_array_equal(found, wanted)
