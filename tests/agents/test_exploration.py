import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purerl
from purerl import DQN, PQN
from purerl.agents.exploration import pink_noise
from tests.helpers import KEY, SPEC

ENVS, STEPS = 64, 512
STATE = DQN(widths=[]).init(KEY, SPEC)


def over_time(draw):
    def one(time, key):
        return draw(STATE.replace(steps=time * ENVS), key)

    return np.asarray(jax.jit(jax.vmap(one))(jnp.arange(STEPS), jax.random.split(KEY, STEPS)))


@pytest.mark.parametrize("components", [1, 4])
def test_pink_noise_is_standard_normal_and_each_octave_adds_its_share_of_correlation(components):
    noise = over_time(lambda state, key: pink_noise(state, key, (ENVS, components), 8))
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.02)
    for lag, shared in ((1, 1 / 2 + 3 / 4 + 7 / 8), (4, 1 / 2), (8, 0)):
        correlation = np.mean(noise[lag:] * noise[:-lag])
        assert correlation == pytest.approx(shared / 4 / components, abs=0.02)
    assert np.mean(noise[:, 1:] * noise[:, :-1]) == pytest.approx(0, abs=0.02)


def test_lasting_choices_keep_epsilon_and_repeat_more_often():
    agent, obs = DQN(widths=[], warmup=0, epsilon=0.4, noise_span=8), jnp.zeros((ENVS, 1))
    actions = over_time(lambda state, key: agent.act(state, obs, key)[0])
    assert actions.mean() == pytest.approx(0.2, abs=0.015)  # the greedy action is 0
    held = (1 / 2 + 3 / 4 + 7 / 8) / 4
    assert np.mean(actions[1:] != actions[:-1]) == pytest.approx((1 - held) * 0.32, abs=0.015)


@pytest.mark.parametrize("kind", [DQN, PQN])
def test_the_torso_sees_observations_standardised_by_those_that_were_acted_on(kind):
    agent = kind(widths=[], normalize_obs=True, rollout_length=2)
    trainer = purerl.Trainer(agent, purerl.envs.make("purerl/CartPole-v1", 8))
    state, rollout = trainer.collect(trainer.init(KEY))
    seen = rollout.timesteps.obs[:-1].reshape(-1, 4)
    np.testing.assert_array_equal(agent.features(state.train, 999 * seen), 999 * seen)
    train, *_ = jax.jit(agent.learn)(state.train, state.replay, rollout, KEY)
    wanted = (seen - seen.mean(0)) / seen.std(0)
    np.testing.assert_allclose(agent.features(train, seen), wanted, atol=1e-3)
