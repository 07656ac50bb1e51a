import dataclasses

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import TD3, Batch, InputError
from tests.helpers import KEY, SPEC, plain

BOX = dataclasses.replace(SPEC, discrete=False, action_shape=(1,), action_low=(-2,))
DDPG = {"num_critics": 1, "policy_delay": 1, "target_period": 1, "target_noise": 0}


class Lines(nn.Module):
    """A policy that is the same in every state, and critics that are linear in the action."""

    slopes: tuple = (2.0, -7.0)
    name_of_offsets: str = "critics"

    def setup(self):
        self.action = self.param("action", nn.initializers.zeros, ())
        first = jnp.array([1.0, 3.0][: len(self.slopes)])
        self.offsets = self.param(self.name_of_offsets, lambda _: first)

    def __call__(self, obs):
        return self.action

    def policy(self, obs):
        return jnp.full((len(obs), 1), self.action)

    def q(self, obs, action):
        return self.offsets[:, None] + jnp.array(self.slopes)[:, None] * action[:, 0]


def batch_of(rows):
    zeros, ones = jnp.zeros((rows, 1)), jnp.ones(rows)
    return Batch(zeros, zeros, ones, 0.9 * ones, zeros)


def gradients(agent, target_action, rows=4):
    state = agent.init(KEY, BOX)
    own = state.params["network"]["params"]
    target = {"action": jnp.float32(target_action), "critics": own["critics"] + 10}
    state = state.replace(target_params={"network": {"params": target}})
    return jax.jit(agent.gradient)(state.params, state, batch_of(rows), None)[0]["network"][
        "params"
    ]


def test_the_target_is_the_lower_critics_and_the_policy_climbs_the_first():
    found = gradients(TD3(network=Lines(), target_noise=0), target_action=0.5)
    np.testing.assert_allclose(found["critics"], np.array([1, 3]) - (1 + 0.9 * (13 - 3.5)))
    assert found["action"] == -2


def test_the_targets_noise_is_clipped_and_then_so_is_its_action():
    agent = TD3(network=Lines((2.0,)), target_noise=1e6, target_noise_clip=0.5)
    found = gradients(agent, target_action=0.8, rows=40_000)
    assert found["critics"] == pytest.approx(1 - (1 + 0.9 * (11 + 2 * (0.3 + 1) / 2)), abs=0.02)


def test_ddpg_has_one_critic_no_noise_in_its_target_and_no_delay():
    found = gradients(TD3(network=Lines((2.0,)), **DDPG), target_action=0.5)
    assert (found["critics"], found["action"]) == pytest.approx((1 - (1 + 0.9 * 12), -2))
    assert set(TD3(widths=[2], **DDPG).init(KEY, BOX).params["network"]["params"]) == {
        *("torso", "head", "critics_0")
    }


@pytest.mark.parametrize("groups", [None, {"action": {"learning_rate": 0.1}}])
def test_the_policy_takes_whole_adam_steps_in_every_third_update_even_after_a_reset(groups):
    agent = TD3(network=Lines(), policy_delay=3, learning_rate=0.1, param_groups=groups)
    state, update, seen = agent.init(KEY, BOX), jax.jit(agent.update), []
    for number in range(7):
        state = agent.reset_optimizer(state) if number == 4 else state
        state, _ = update(state, batch_of(4))
        seen.append(state.params["network"]["params"])
    np.testing.assert_allclose(
        [x["action"] for x in seen], [0.1] * 3 + [0.2] * 3 + [0.3], rtol=1e-4
    )
    assert (np.diff([x["critics"][0] for x in seen]) != 0).all()


def test_a_network_whose_critics_cannot_be_told_from_its_policy_is_refused():
    with pytest.raises(InputError, match=r"policy_delay.*under the name critics"):
        TD3(network=Lines(name_of_offsets="q1")).init(KEY, BOX)


def test_training_adds_noise_after_a_uniform_warmup_and_evaluation_none():
    agent = TD3(network=Lines(), warmup=10, exploration_noise=0.2)
    state, obs = agent.init(KEY, BOX), jnp.zeros((5_000, 1))
    spreads = [agent.act(state.replace(steps=steps), obs, KEY)[0].std() for steps in (9, 10)]
    np.testing.assert_allclose(spreads, [3**-0.5, 0.2], rtol=0.05)
    assert not agent.act(state, obs, KEY, mode="eval")[0].any()


def test_the_policys_gradient_is_the_same_without_the_second_critics_pass():
    class EveryCritic(TD3):
        def q(self, *given):
            return super().q(*given)

    state = TD3(widths=[8]).init(KEY, BOX)
    batch = batch_of(4)._replace(obs=jnp.arange(4.0)[:, None])
    (own, plain) = (
        jax.jit(kind(widths=[8]).update)(state, batch)[0].opt_state for kind in (TD3, EveryCritic)
    )
    chex.assert_trees_all_close(own, plain, atol=1e-7)


def test_a_policys_batch_statistics_move_only_in_its_own_updates():
    class Normalized(Lines):
        def setup(self):
            super().setup()
            self.norm = nn.BatchNorm(momentum=0.5)

        def __call__(self, obs):
            return self.policy(obs)

        def policy(self, obs, train=False):
            return self.action + self.norm(obs, use_running_average=not train)

    agent, means = plain(TD3)(network=Normalized()), []
    state, update = agent.init(KEY, BOX), jax.jit(agent.update)
    for _ in range(4):
        state, _ = update(state, batch_of(4)._replace(obs=jnp.full((4, 1), 8.0)))
        means.append(state.params["network"]["batch_stats"]["norm"]["mean"].item())
    assert means == [4, 4, 6, 6]
