"""Learning from a rollout that older parameters collected."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import PPO, PolicyBatch, RecurrentPPO, Trainer, envs
from tests.helpers import KEY, SPEC


@pytest.mark.long
@pytest.mark.parametrize(("kind", "env"), [(PPO, "Pendulum-v1"), (RecurrentPPO, "CartPole-v1")])
def test_a_refreshed_rollout_has_what_the_present_parameters_would_have_stored(kind, env):
    agent = kind(widths=[8], rollout_length=6)
    trainer = Trainer(agent, envs.make(env, 3, max_episode_steps=4), loop="pipelined")
    state, rollout = trainer.collect(trainer.collect(trainer.init(KEY))[0])
    stale = rollout._replace(extras=jax.tree.map(jnp.ones_like, rollout.extras))
    fresh = jax.jit(agent.refresh_rollout)(state.train, stale).extras
    expected = {"value": rollout.extras["value"], "proximal_log_prob": rollout.extras["log_prob"]}
    chex.assert_trees_all_close(fresh, stale.extras | expected, atol=1e-5)


def test_ppo_clips_around_the_proximal_policy_and_weighs_by_the_one_that_acted():
    agent = PPO(widths=[], clip_range=0.2)
    acted, proximal, now = np.log([[0.1, 0.8, 0.2], [0.2, 0.4, 0.4], [0.22, 0.6, 0.2]])
    advantage = jnp.array([1.0, 1, -1])
    batch = PolicyBatch(None, None, acted, None, advantage, None, proximal_log_prob=proximal)
    loss, metrics = agent.policy_loss(agent.init(KEY, SPEC), batch, now)
    assert loss == pytest.approx(-(2 * 1.1 + 0.5 * 1.2 - 2 * 0.8) / 3)
    assert metrics["clip_fraction"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.long
def test_a_rounds_first_update_starts_from_the_proximal_policy(lag):
    class Drifting(PPO):
        def policy_loss(self, state, batch, log_prob):
            loss, metrics = super().policy_loss(state, batch, log_prob)
            return loss, metrics | {"drift": jnp.abs(log_prob - batch.log_prob).mean()}

    agent = Drifting(widths=[8], rollout_length=8, epochs=1, learning_rate=0.05, normalize_obs=True)
    trainer = Trainer(agent, envs.make("Pendulum-v1", 4), loop="pipelined", lag=lag)
    _, metrics = trainer.step(trainer.step(trainer.init(KEY), 3)[0])
    assert metrics["approx_kl"] < 1e-9
    # With one update a round, the learner differs from the actor only through the lag.
    assert metrics["drift"] > 0.01 if lag else metrics["drift"] < 1e-5
