"""`normalize_obs` in subclasses that have methods of their own."""

import warnings

import jax
import numpy as np
import pytest

from purerl import DQN, SAC, Trainer, envs
from purerl.agents import track_observations
from purerl.agents.contract import NoEffectWarning
from purerl.networks import MLP, QNetwork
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


@pytest.mark.parametrize("on", [False, True])
@pytest.mark.parametrize(
    ("kind", "method"), [(Idle, "Idle.learn"), (Bare, "Bare.make_network"), (Tracking, None)]
)
def test_a_warning_names_the_method_that_leaves_it_out(kind, method, on):
    agent = kind(widths=[4], capacity=99, normalize_obs=on)
    trainer = Trainer(agent, envs.make("purerl/CartPole-v1", 2))
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.eval_shape(lambda: trainer.step(trainer.init(KEY)))
    texts = [str(each.message) for each in caught if each.category is NoEffectWarning]
    assert [method in text for text in texts] == [True] * bool(on and method)


def test_moments_of_no_rows_leave_observations_as_they_are():
    obs = np.full((1, *BOX.obs_shape), 50, np.float32)
    plain, normalized = (SAC(widths=[4], normalize_obs=on) for on in (False, True))
    found, wanted = (agent.values(agent.init(KEY, BOX), obs) for agent in (normalized, plain))
    np.testing.assert_array_equal(found, wanted)
