import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from purerl import DQN, InputError
from purerl.optimizers import RMSProp
from purerl.schedules import Linear


def test_numbers_are_leaves_and_shapes_are_static():
    def structure(agent):
        return jax.tree.structure(agent.without_task_defaults())

    assert jax.tree.structure(DQN(gamma=0.5)) == jax.tree.structure(DQN(gamma=0.9))
    assert structure(DQN(learning_rate=1e-4, gamma=0.5, target_period=7)) == structure(DQN())
    assert structure(DQN(epsilon=Linear(0.5, 0, over=3))) == structure(DQN())
    for change in (
        {"n_step": 2},
        {"warmup": 7},
        {"batch_size": 8},
        {"double_q": True},
        {"widths": [8]},
    ):
        assert structure(DQN(**change)) != structure(DQN())


def test_an_agent_can_be_built_under_vmap():
    rates = jax.vmap(lambda rate: DQN(learning_rate=rate).learning_rate)(jnp.array([1.0, 2.0]))
    assert rates.tolist() == [1, 2]


def test_agents_are_frozen_and_survive_config_and_pickle():
    agent = DQN(optimizer=RMSProp(centered=True), widths=[3, 4], n_step=np.int64(2))
    assert DQN.from_config(agent.to_config()) == agent == pickle.loads(pickle.dumps(agent))
    with pytest.raises(dataclasses.FrozenInstanceError):
        agent.gamma = 0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.5}, "gamma: should be less than or equal to 1, not 1.5"),
        ({"gamma": float("nan")}, "gamma: should be a finite number"),
        ({"gamma": True}, "gamma: should be a number"),
        ({"n_step": 2.5}, "n_step: should be a valid integer, not 2.5"),
        ({"widths": [64, 0]}, "widths: should be greater than or equal to 1, not 0"),
        ({"td_loss": "l1"}, "'huber' or 'squared'"),
        ({"optimizer": "adamm"}, "optimizer.type: .* Did you mean 'adam'"),
        ({"optimizer": optax.adam(1e-3)}, "function of the learning rate"),
        ({"epsilon": {"type": "linear", "start": 1, "end": 0}}, "epsilon.over: is missing"),
        ({"batch_size": lambda step: 32}, "max_batch_size: is needed"),
        ({"batch_size": Linear(8, 64, over=9), "max_batch_size": 32}, "passes max_batch_size"),
        ({"network": "cnn"}, "network: should be a Flax module"),
    ],
)
def test_bad_values_name_their_key(settings, message):
    with pytest.raises(InputError, match=message):
        DQN(**settings)
