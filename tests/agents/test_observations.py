"""`normalize_obs` in subclasses that have methods of their own."""

import numpy as np
import pytest

from purerl import A3C, DQN, PPO, SAC, Batch, InputError, Trainer, envs
from purerl.agents import track_observations
from purerl.agents.state import obs_moments
from purerl.networks import MLP, QNetwork
from tests.agents.test_td3 import BOX
from tests.helpers import KEY


class Idle(DQN):
    def learn(self, state, replay, rollout, key):
        return state, replay, {}


class Tracking(DQN):
    def learn(self, state, replay, rollout, key):
        return track_observations(state, rollout), replay, {}


class OwnNetwork(DQN):
    def make_network(self, spec):
        return QNetwork(MLP((4,)), 2)


class Bare(OwnNetwork):
    def init(self, key, spec):
        return self.state_with_target(self.make_network(spec).init(key, spec.blank_obs()), spec)


class IdlePPO(PPO):
    learn = Idle.learn


ENV = envs.make("purerl/CartPole-v1", 2)


@pytest.mark.parametrize("kind", [Idle, Tracking, IdlePPO])
def test_the_normalisers_see_each_step_once_whatever_learn_does(kind):
    trainer = Trainer(kind(widths=[4], rollout_length=3), ENV)
    train = trainer.step(trainer.init(KEY), 2)[0].train
    assert obs_moments(train).rows == 12
    assert kind is IdlePPO or train.target_params["obs_moments"].rows == 0


@pytest.mark.parametrize("kind", [OwnNetwork, PPO, A3C, SAC])
def test_every_family_standardises_where_its_network_is_called(kind):
    spec = BOX if kind is SAC else ENV.spec
    on, off = (kind(normalize_obs=flag) for flag in (True, False))
    obs = np.random.default_rng(0).normal(100, 30, (8, *spec.obs_shape)).astype(np.float32)
    state = track_observations(on.init(KEY, spec), Batch(obs, *[None] * 4))
    standardised = (obs - obs.mean(axis=0)) / obs.std(axis=0)
    wanted = off.values(off.init(KEY, spec), standardised)
    np.testing.assert_allclose(on.values(state, obs), wanted, atol=1e-4)
    if kind is A3C:  # its workers act with their own copies
        np.testing.assert_allclose(on.behavior(state, obs)[1], wanted, atol=1e-4)


def test_a_network_without_a_normaliser_refuses_the_setting_and_drops_the_default():
    with pytest.raises(InputError, match=r"normalize_obs: has no effect.*init"):
        Trainer(Bare(normalize_obs=True), ENV)
    assert not Trainer(Bare(), ENV).agent.normalize_obs


def test_moments_of_no_rows_leave_observations_as_they_are():
    obs = np.full((1, *BOX.obs_shape), 50, np.float32)
    plain, normalized = (SAC(widths=[4], normalize_obs=on) for on in (False, True))
    found, wanted = (agent.values(agent.init(KEY, BOX), obs) for agent in (normalized, plain))
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("kind", [DQN, PPO])
def test_weights_without_moments_leave_the_normaliser_as_it_is(kind):
    state = track_observations(
        kind(widths=[2]).init(KEY, ENV.spec), Batch(np.ones((3, 4)), *[None] * 4)
    )
    assert obs_moments(state.with_params({"params": state.params["params"]})).rows == 3
