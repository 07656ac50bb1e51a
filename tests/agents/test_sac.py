import dataclasses
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purerl
from purerl import SAC, Batch, InputError
from purerl.agents.state import obs_moments
from purerl.distributions import TanhGaussian
from tests.helpers import KEY, SPEC, tiny

BOX = dataclasses.replace(SPEC, discrete=False, action_shape=(1,), action_low=(-2,))


class Lines(nn.Module):
    """A policy that is the same in every state, and critics that are linear in the action."""

    def setup(self):
        self.mean = self.param("mean", nn.initializers.zeros, ())
        self.log_std = self.param("log_std", lambda _: jnp.float32(-4))
        self.offsets = self.param("offsets", lambda _: jnp.array([1.0, 3.0]))

    def __call__(self, obs):
        return self.mean

    def policy(self, obs):
        return TanhGaussian(
            jnp.full((len(obs), 1), self.mean), jnp.full((len(obs), 1), self.log_std)
        )

    def q(self, obs, action):
        return self.offsets[:, None] + jnp.array([[2.0], [-7.0]]) * action[:, 0]


def test_each_loss_has_the_papers_gradient_and_reaches_only_its_own_parameters():
    agent, rows = SAC(network=Lines(), initial_temperature=0.5), 40_000
    state = agent.init(KEY, BOX)
    target = jax.tree.map(lambda x: x + 10 * (x.ndim == 1), state.params)  # critics of 11 and 13
    zeros, ones = jnp.zeros((rows, 1)), jnp.ones(rows)
    batch = Batch(zeros, zeros, ones, 0.9 * ones, zeros)
    state = state.replace(target_params=target)
    grads, metrics = jax.jit(agent.gradient)(state.params, state, batch, None)

    entropy = 0.5 * np.log(2 * np.pi * np.e) - 4  # so narrow that tanh changes nothing
    wanted = 1 + 0.9 * (11 + 0.5 * entropy)
    found = grads["network"]["params"]
    np.testing.assert_allclose(found["offsets"], np.array([1, 3]) - wanted, atol=0.02)
    assert found["mean"] == pytest.approx(-2, abs=0.02)  # the lower critic's slope
    assert found["log_std"] == pytest.approx(-0.5, abs=0.02)  # entropy, at the temperature
    assert grads["log_temperature"] == pytest.approx(entropy + 1, abs=0.02)
    assert metrics["entropy"] == pytest.approx(entropy, abs=0.02)


def test_the_warmup_is_uniform():
    agent = SAC(network=Lines(), warmup=10)
    state, obs = agent.init(KEY, BOX), jnp.zeros((5_000, 1))
    spreads = [agent.act(state.replace(steps=steps), obs, KEY)[0].std() for steps in (9, 10)]
    np.testing.assert_allclose(spreads, [3**-0.5, np.exp(-4)], rtol=0.05)


@pytest.mark.parametrize(
    ("spec", "word"),
    [
        (purerl.Spec.with_choices(10**5, obs_shape=(1,)), "PPO takes any"),
        (dataclasses.replace(BOX, action_high=(np.inf,)), "unbounded"),
    ],
)
def test_actions_that_it_cannot_take_are_refused(spec, word):
    with pytest.raises(InputError, match=word):
        SAC().check(spec, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.long
def test_the_moments_are_the_observations_own_and_no_update_moves_them():
    agent = SAC(widths=[4], normalize_obs=True, warmup=0, capacity=99, batch_size=4)
    agent = agent.without_task_defaults()
    trainer = purerl.Trainer(agent, purerl.envs.make("purerl/Swingup-v0", 8))
    state, rollout = trainer.collect(trainer.init(KEY))
    train, *_ = agent.learn(state.train, state.replay, rollout, KEY)
    moments, seen = obs_moments(train), rollout.timesteps.obs[0]
    assert train.updates == 8
    np.testing.assert_allclose(moments[:2], [seen.mean(0), seen.var(0)], atol=1e-6)
    network = {k: v for k, v in train.params["network"].items() if k != "obs_moments"}
    plain = train.replace(params=train.params | {"network": network})
    wanted = agent.values(plain, moments.normalize(seen))
    np.testing.assert_allclose(agent.values(train, seen), wanted, rtol=1e-5)


@pytest.mark.long
def test_a_run_from_before_normalize_obs_resumes():
    agent = {"widths": [4], "capacity": 99, "normalize_obs": False}
    tiny("Pendulum-v1", algorithm="sac", agent=agent, out="run").close()
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("  normalize_obs: false\n", ""))
    assert "normalize_obs" not in config.read_text()
    assert purerl.resume("run", steps=60, progress=False).summary["steps"] == 60
