import dataclasses
import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from purerl import A2C, A3C, PPO, InputError, PolicyBatch, Trainer, envs
from purerl.agents.state import obs_moments
from purerl.distributions import Categorical, Gaussian
from purerl.networks import MLP
from purerl.optimizers import SGD, Adam
from tests.counters import Counter
from tests.helpers import KEY, SPEC, plain, rollout_of


class Table(nn.Module):
    """The same logits everywhere, and a value that is `slope` times the observation."""

    @nn.compact
    def __call__(self, obs):
        logits = self.param("logits", nn.initializers.zeros, (2,))
        slope = self.param("slope", nn.initializers.ones, ())
        return Categorical(jnp.broadcast_to(logits, (len(obs), 2))), slope * obs[:, 0]


def acted(agent, state, rollout):
    """The rollout with the extras that the agent would have stored."""
    extras = jax.vmap(lambda obs: agent.act(state, obs, KEY)[2])(rollout.timesteps.obs[:-1])
    return rollout._replace(extras=extras)


def trained(agent, rounds, num_envs=4, env="purerl/CartPole-v1", **options):
    trainer = Trainer(agent, envs.make(env, num_envs, options=options))
    return trainer.step(trainer.init(KEY), rounds)


@pytest.mark.parametrize(("end", "final"), [("last", 2), ("terminal", 0)])
def test_targets_bootstrap_from_the_final_observation_and_never_cross_an_end(end, final):
    agent = plain(A2C)(network=Table(), gamma=0.5)
    state = agent.init(KEY, SPEC)
    batch = agent.batch(state, acted(agent, state, rollout_of([1, 1, 0, 8, 8], **{end: [2]})))
    assert batch.valid.tolist() == [True, True, False, True, True]
    expected = [1.5 + final / 4, 1 + final / 2, 12 + 5 / 4, 8 + 5 / 2]
    np.testing.assert_allclose(batch.target[batch.valid], expected)
    np.testing.assert_allclose(batch.advantage, batch.target - np.arange(5))


def test_the_reset_step_is_in_no_normaliser_and_no_loss():
    agent = PPO(
        network=Table(), gamma=0.5, normalize_obs=True, normalize_rewards=True, batch_size=3
    )
    state = agent.init(KEY, SPEC)
    rollout = acted(agent, state, rollout_of([2, 2, 0, 4, 4], terminal=[2]))
    learn = jax.jit(agent.learn)
    new, returns, _ = learn(state, agent.init_replay(state, 1), rollout, KEY)
    for moments, seen in ((obs_moments(new), [0, 1, 3, 4]), (new.return_moments, [2, 3, 4, 6])):
        np.testing.assert_allclose(np.hstack(moments), [np.mean(seen), np.var(seen), 4], 1e-6)
    assert returns == 6

    steps = rollout.timesteps
    steps.obs[2], steps.reward[3], rollout.action[2] = 77, 99, 1
    changed, *_ = learn(state, agent.init_replay(state, 1), acted(agent, state, rollout), KEY)
    chex.assert_trees_all_equal(changed, new)


def policy_batch(rows):
    zeros = jnp.zeros(rows)
    return PolicyBatch(
        jnp.ones((rows, 1)), zeros.astype(int), zeros + np.log(0.5), zeros, zeros + 1, zeros
    )


def test_each_epoch_uses_every_row_once_in_a_new_order():
    seen = []

    class Watched(PPO):
        def policy_loss(self, state, batch, log_prob):
            jax.debug.callback(
                lambda rows, valid: seen.append(rows[valid].tolist()),
                batch.target,
                batch.valid,
                ordered=True,
            )
            return super().policy_loss(state, batch, log_prob)

    agent = Watched(network=Table(), epochs=2, batch_size=4)
    batch = policy_batch(10)._replace(target=jnp.arange(10.0))
    state, _ = agent.improve(agent.init(KEY, SPEC), batch, KEY)
    jax.effects_barrier()
    first, second = (np.concatenate(epoch).tolist() for epoch in (seen[:3], seen[3:]))
    assert state.updates == len(seen) == 6
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_the_kl_stop_and_what_ppo_reports():
    agent = PPO(network=Table(), optimizer=SGD(), learning_rate=0.1, epochs=20)
    agent = agent.replace(normalize_advantages=False, max_grad_norm=None)
    state, batch = agent.init(KEY, SPEC), policy_batch(2)
    # Each step adds about 0.1 to the logits' difference d, and the KL is about d² / 8.
    assert agent.improve(state, batch, KEY)[0].updates == 20
    assert agent.replace(max_kl=0.003).improve(state, batch, KEY)[0].updates == 2
    _, metrics = agent.update(state, batch._replace(log_prob=jnp.log(jnp.array([0.5, 0.25]))))
    reported = [metrics[name] for name in ("approx_kl", "clip_fraction", "entropy")]
    np.testing.assert_allclose(reported, [(1 - np.log(2)) / 2, 0.5, np.log(2)], rtol=1e-5)


def test_the_log_probability_is_that_of_the_unclipped_action():
    agent = PPO(widths=[], initial_std=3, rollout_length=20)
    box = spaces.Box(0, 10, (1,))
    trainer = Trainer(agent, envs.make(functools.partial(Counter, 99, actions=box)))
    _, rollout = trainer.collect(state := trainer.init(KEY))
    action = rollout.action[:, 0]
    assert np.abs(action).max() > 2
    np.testing.assert_allclose(rollout.timesteps.obs[1:, 0, 1:], 5 + 5 * action.clip(-1, 1), 1e-5)
    policy, _ = agent.policy(state.train, rollout.timesteps.obs[:-1, 0])
    np.testing.assert_allclose(jnp.exp(policy.log_std), 3, rtol=1e-5)
    np.testing.assert_allclose(rollout.extras["log_prob"][:, 0], policy.log_prob(action), 1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("space", "best"),
    [
        (spaces.MultiDiscrete([2, 4], start=[0, -1]), [1, 2]),
        (spaces.MultiBinary([2, 2]), [[1, 1], [1, 1]]),
    ],
)
def test_several_discrete_choices_are_learnt(space, best):
    class Sum(Counter):
        def step(self, action):
            return super().step(action)[0] * 0, float(action.sum()), True, False, {}

    agent = PPO(widths=[], learning_rate=0.05, rollout_length=16)
    state, _ = trained(agent, 15, env=Sum, actions=space)
    action, *_ = agent.act(state.train, jnp.zeros((1, 2)), KEY, mode="greedy")
    assert state.train.spec.to_env(action)[0].tolist() == best


@pytest.mark.parametrize(("shared", "torsos"), [(True, 1), (False, 2)])
def test_a_torso_of_ones_own_is_shared_or_copied(shared, torsos):
    agent = A2C(torso=MLP((5,)), shared_torso=shared)
    shapes = jax.tree.leaves(jax.eval_shape(lambda: agent.init(KEY, SPEC).params))
    assert [leaf.shape for leaf in shapes].count((1, 5)) == torsos


@pytest.mark.long
def test_a3c_with_one_worker_is_a2c():
    settings = {"widths": [8], "normalize_obs": True, "normalize_rewards": True}
    a2c, a3c = (trained(a, 20)[0].train for a in (A2C(**settings), A3C(workers=1, **settings)))
    assert a2c.updates == a3c.updates == 20
    chex.assert_trees_all_close((a2c.params, a2c.opt_state), (a3c.params, a3c.opt_state), atol=1e-5)


@pytest.mark.long
def test_a3c_follows_the_papers_rule_worker_by_worker():
    settings = {"network": Table(), "optimizer": Adam(), "learning_rate": 0.1, "n_step": 4}
    agent, single = plain(A3C)(workers=3, **settings), plain(A2C)(**settings)
    trainer = Trainer(agent, envs.make("purerl/CartPole-v1", 6))
    state, _ = trainer.step(trainer.init(KEY), 3)
    state, rollout = trainer.collect(state)
    result, *_ = jax.jit(agent.learn)(state.train, None, rollout, KEY)

    @jax.jit
    def push(shared, copy, own):
        local = shared.replace(params=copy)
        policy, value = jax.vmap(single.policy, (None, 0))(local, own.timesteps.obs[:-1])
        grads, _ = single.gradient(copy, local, single.batch(local, own))
        acting = {"log_prob": policy.log_prob(own.action), "value": value}
        return single.descend(shared, grads, jnp.int32(1))[0], acting

    shared = state.train
    for worker in range(3):
        copy = jax.tree.map(lambda x, i=worker: x[i], state.train.worker_params)
        own = jax.tree.map(lambda x, i=worker: x[:, 2 * i : 2 * i + 2], rollout)
        assert copy["params"]["slope"] != shared.params["params"]["slope"]  # it is stale
        shared, acting = push(shared, copy, own)
        chex.assert_trees_all_close(own.extras, acting, atol=1e-6)
        refreshed = jax.tree.map(lambda x, i=worker: x[i], result.worker_params)
        chex.assert_trees_all_close(refreshed, shared.params, atol=1e-5)
    chex.assert_trees_all_close(result.opt_state, shared.opt_state, atol=1e-5)


def test_refusals():
    env = envs.make("CartPole-v1", 6)
    with pytest.raises(InputError, match=r"multiple of agent\.workers, 4, not 6"):
        Trainer(A3C(workers=4), env)
    with pytest.raises(InputError, match="A2C allows a lag of at most 0"):
        Trainer(A2C(), env, loop="pipelined", lag=1)
    with pytest.raises(InputError, match="should return a distribution"):
        Trainer(PPO(network=nn.Dense(2)), env)
    with pytest.raises(InputError, match=r"should be Categorical\(logits=\(1, 3\)\)"):
        Trainer(PPO(network=Table()), envs.make("Acrobot-v1"))


def test_a3cs_workers_act_on_an_update_made_by_hand():
    agent = A3C(network=Table(), workers=2)
    state, _ = agent.update(agent.init(KEY, SPEC), policy_batch(2))
    acting, shared = (f(state, jnp.ones((2, 1)))[0].logits for f in (agent.behavior, agent.policy))
    assert shared.any()
    np.testing.assert_array_equal(acting, shared)


def test_rewards_that_hardly_vary_keep_their_differences_and_their_units():
    agent = plain(A2C)(network=Table(), gamma=0, normalize_rewards=True)
    state = agent.init(KEY, SPEC)
    rollout = acted(agent, state, rollout_of([99, 101]))
    state, *_ = agent.replace(learning_rate=0).learn(state, jnp.zeros(1), rollout, KEY)
    target = agent.batch(state, rollout).target  # as observations, these give themselves as values
    np.testing.assert_allclose(agent.values(state, target[:, None]), [99, 101], rtol=1e-5)


def test_only_a_mean_beyond_a_finite_bound_is_penalised():
    class Means(nn.Module):
        @nn.compact
        def __call__(self, obs):
            mean = self.param("mean", lambda _: jnp.array([[3.0, -1.5, 0.9, 7.0]]))
            return Gaussian(mean, jnp.zeros_like(mean)), obs[:, 0]

    bounds = {"action_low": (-2, 0, -1, -np.inf), "action_high": (2, 9, 1, np.inf)}
    spec = dataclasses.replace(SPEC, discrete=False, action_shape=(4,), **bounds)
    agent, zero = A2C(network=Means(), bound_weight=0.1), jnp.zeros(1)
    state = agent.init(KEY, spec)
    batch = PolicyBatch(jnp.zeros((1, 1)), jnp.zeros((1, 4)), zero, zero, zero, zero)
    grads, metrics = agent.gradient(state.params, state, batch)
    assert metrics["loss"] == pytest.approx(0.1 * (2**2 + 0.5**2))
    np.testing.assert_allclose(grads["params"]["mean"], [[0.4, -0.1, 0, 0]], atol=1e-6)
