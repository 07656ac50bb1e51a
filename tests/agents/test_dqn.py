import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from purerl import DQN, Batch, InputError, Trainer, envs
from purerl.agents import off_policy
from purerl.config.resolve import resolve
from purerl.optimizers import SGD
from purerl.schedules import Linear, Piecewise
from tests.helpers import KEY, SPEC, plain, rollout_of


class Table(nn.Module):
    """The same two action values for every observation."""

    @nn.compact
    def __call__(self, obs):
        return jnp.broadcast_to(self.param("q", nn.initializers.zeros, (2,)), (len(obs), 2))


def table(*values):
    return {"params": {"q": jnp.float32(values)}}


def batch_of(rewards, discount=0.0, **fields):
    size = len(rewards)
    obs = jnp.zeros((size, 1))
    return Batch(
        obs, jnp.zeros(size, int), jnp.float32(rewards), jnp.full(size, discount), obs, **fields
    )


def trained(agent, rounds, num_envs, env="purerl/CartPole-v1"):
    trainer = Trainer(agent, envs.make(env, num_envs))
    return trainer.step(trainer.init(KEY), rounds)


def test_natures_first_rmsprop_step():
    agent = resolve("dqn-breakout-nature", {}).agent.replace(network=Table())
    state, _ = jax.jit(agent.update)(agent.init(KEY, SPEC), batch_of([0.1] + [0] * 31))
    assert state.params["params"]["q"][0] == pytest.approx(2.4427e-4, rel=1e-4)


@pytest.mark.parametrize(("double_q", "error"), [(False, 0.5 * 8 - 2), (True, 0.5 * 4 - 2)])
def test_the_target_network_values_the_next_action(double_q, error):
    agent = plain(DQN)(network=Table(), double_q=double_q)
    state = agent.init(KEY, SPEC).replace(params=table(2, 1), target_params=table(4, 8))
    assert agent.update(state, batch_of([0], discount=0.5))[1]["td_error"] == error


@pytest.mark.parametrize(("values", "penalty"), [((2, 1), 0), ((2, 2.5), 0.5), ((2, 9), 1)])
def test_the_action_gap_lowers_only_a_worse_actions_target_and_has_no_gradient(values, penalty):
    agent = plain(DQN)(
        network=Table(), action_gap=0.5, td_loss="squared", optimizer=SGD(), learning_rate=1
    )
    state, _ = agent.update(agent.init(KEY, SPEC).replace(params=table(*values)), batch_of([3]))
    chex.assert_trees_all_close(state.params, table(3 - 0.5 * penalty, values[1]))


def test_a_scheduled_n_sets_each_windows_length():
    agent = plain(DQN)(network=Table(), gamma=0.5, n_step=Linear(4, 1, over=30), capacity=20)
    state = agent.init(KEY, SPEC)
    replay = agent.store(state, agent.init_replay(state, 1), rollout_of([1] * 9))
    for steps, n in ((0, 4), (9, 3), (22, 2), (99, 1)):
        batch = jax.jit(agent.sample)(state.replace(steps=jnp.int32(steps)), replay, KEY)
        length = np.minimum(n, 9 - batch.obs[:, 0])
        np.testing.assert_array_equal(batch.next_obs[:, 0] - batch.obs[:, 0], length)
        np.testing.assert_allclose(
            [batch.discount, batch.reward], [0.5**length, 2 - 2 * 0.5**length]
        )
    with pytest.raises(InputError, match="n_step: should be a number"):
        DQN(n_step=lambda step: 3)


@pytest.mark.parametrize(
    ("rewards", "n"), [([1] * 12, 1), ([0, 0, -1] * 4, 2), ([0] * 5 + [1], 4), ([0] * 12, 5)]
)
def test_n_stays_long_where_rewards_are_rare(rewards, n):
    agent = plain(DQN)(
        network=Table(), n_step=Linear(5, 1, over=3), n_step_rewards=0.7, capacity=40
    )
    state = agent.init(KEY, SPEC)
    replay = agent.store(state, agent.init_replay(state, 1), rollout_of(rewards))
    batch = jax.jit(agent.sample)(state.replace(steps=jnp.int32(99)), replay, KEY)
    assert (batch.next_obs[:, 0] - batch.obs[:, 0]).max() == n


def test_glorots_weights_reach_the_output_layer():
    state = plain(DQN)(widths=[600], weight_init="glorot").init(KEY, SPEC)
    assert np.abs(state.params["params"]["actions"]["kernel"]).max() == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "step"),
    [({}, 0.5), ({"td_loss": "squared"}, 5), ({"td_loss": "squared", "max_grad_norm": 2}, 2)],
)
def test_loss_weights_and_clipping(settings, step):
    agent = plain(DQN)(network=Table(), optimizer=SGD(), learning_rate=1, **settings)
    state, _ = agent.update(agent.init(KEY, SPEC), batch_of([10], weight=jnp.array([0.5])))
    assert state.params["params"]["q"][0] == pytest.approx(step)


def test_with_no_valid_row_the_optimiser_is_skipped():
    agent = plain(DQN)(network=Table())
    state, _ = agent.update(agent.init(KEY, SPEC), batch_of([1]))
    chex.assert_trees_all_equal(
        agent.update(state, batch_of([1], valid=jnp.array([False])))[0],
        state.replace(unearned=state.unearned + 4),
    )


def test_learning_rates_can_be_swept_with_any_optax_factory():
    def first_step(rate):
        agent = plain(DQN)(network=Table(), optimizer=optax.adam, learning_rate=rate)
        return agent.update(agent.init(KEY, SPEC), batch_of([1]))[0].params["params"]["q"][0]

    np.testing.assert_allclose(jax.vmap(first_step)(jnp.array([0.1, 0.3])), [0.1, 0.3], rtol=1e-4)


@pytest.mark.long
def test_gradients_are_averaged_over_a_device_axis_by_valid_count():
    agent = plain(DQN)(network=Table(), optimizer=SGD(), learning_rate=1, td_loss="squared")
    state = agent.init(KEY, SPEC).replace(axis="devices")
    batch = batch_of([1, 2, 6, 50], valid=jnp.array([True, True, True, False]))
    halves = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), batch)
    states, _ = jax.vmap(lambda half: agent.update(state, half), axis_name="devices")(halves)
    np.testing.assert_allclose(states.params["params"]["q"][:, 0], [3, 3], rtol=1e-6)


@pytest.mark.parametrize(
    ("tau", "steps", "target"), [(1, 9, 0), (1, 10, 8), (0.5, 10, 4), (0.5, 25, 6)]
)
def test_hard_and_polyak_syncs(tau, steps, target):
    agent = plain(DQN)(network=Table(), target_period=10, tau=tau)
    state = agent.init(KEY, SPEC).replace(params=table(8, 8), steps=jnp.int32(steps))
    assert agent.update(state, batch_of([0]))[0].target_params["params"]["q"][0] == target


@pytest.mark.long
def test_periods_and_updates_count_steps_over_all_environments():
    agent = plain(DQN)(
        network=Table(), target_period=501, updates_per_step=0.03, warmup=10, capacity=99
    )
    state, _ = trained(agent, rounds=501, num_envs=10)
    assert (state.train.steps, state.train.syncs, state.train.updates) == (5010, 10, 150)


@pytest.mark.long
def test_seven_moving_values_never_recompile(compilations):
    agent = plain(DQN)(
        network=Table(),
        prioritized=True,
        warmup=0,
        capacity=500,
        batch_size=lambda step: 4 + step // 20,
        max_batch_size=16,
        epsilon=Linear(1, 0, over=10, unit="episodes"),
        alpha=Linear(1, 0, over=200),
        beta=Linear(0, 1, over=400),
        target_period=Piecewise([(0, 30), (201, 7)], interpolate=False),
        learning_rate=optax.linear_schedule(1e-3, 0, 400),
        updates_per_step=Piecewise([(0, 0.5), (201, 2)], interpolate=False),
    )
    trainer = Trainer(agent, envs.make("purerl/CartPole-v1", 4))
    state, _ = trainer.step(trainer.init(KEY), 50)
    assert compilations
    compilations.clear()
    state, metrics = trainer.step(state, 50)
    assert not compilations
    assert (state.train.updates, state.train.syncs) == (100 + 400, 6 + (400 - 180) // 7)
    assert (metrics["beta"], state.replay.priorities.alpha) == (1, 0)
    assert metrics["learning_rate"] == pytest.approx(0, abs=1e-9)
    assert metrics["epsilon"] == pytest.approx(max(0, 1 - metrics["episodes"] / 10))


@pytest.mark.long
def test_a_scheduled_batch_is_masked():
    agent = DQN(batch_size=Linear(2, 10, over=100), capacity=10)
    state = agent.init(KEY, SPEC).replace(steps=jnp.int32(50))
    replay = agent.store(state, agent.init_replay(state, 1), rollout_of([1, 2]))
    assert agent.sample(state, replay, KEY).valid.tolist() == [True] * 6 + [False] * 4


def test_new_rows_can_get_their_own_error_and_updates_replace_it():
    agent = plain(DQN)(
        network=Table(), prioritized=True, new_priority="td_error", warmup=0, capacity=9, gamma=0.5
    )
    state, rollout = agent.init(KEY, SPEC), rollout_of([2, -3, 0, 5], terminal=[2])
    replay = jax.jit(agent.store)(state, agent.init_replay(state, 1), rollout)
    np.testing.assert_allclose(replay.priorities.raw[:5], [2, 3, 0, 5, 0], atol=1e-5)

    agent = agent.replace(new_priority="largest")
    state = state.replace(steps=jnp.int32(4))
    _, replay, _ = jax.jit(agent.learn)(state, agent.init_replay(state, 1), rollout, KEY)
    np.testing.assert_allclose(replay.priorities.raw[:5], [2, 3, 0, 5, 0], atol=1e-5)


@pytest.mark.long
def test_sampling_in_blocks_changes_only_the_speed(monkeypatch):
    agent = DQN(warmup=0, rollout_length=8, widths=[8], capacity=500, double_q=True)
    assert off_policy.block_size(agent, SPEC, 32) == 8
    blocks, _ = trained(agent, 5, 4)
    monkeypatch.setattr(off_policy, "_LARGEST_BLOCK", 1)
    plain, _ = trained(agent, 5, 4)
    assert blocks.train.updates == 40
    chex.assert_trees_all_close(blocks.train, plain.train, atol=1e-5)


def test_warmup_acts_at_random_and_evaluation_has_its_own_epsilon():
    agent = plain(DQN)(network=Table(), epsilon=0, eval_epsilon=0.2, warmup=10)
    state, obs = agent.init(KEY, SPEC).replace(params=table(1, 0)), jnp.zeros((10_000, 1))

    def share(steps, mode):
        return agent.act(state.replace(steps=steps), obs, KEY, mode=mode)[0].mean()

    shares = [share(9, "train"), share(10, "train"), share(0, "eval"), share(0, "greedy")]
    np.testing.assert_allclose(shares, [0.5, 0, 0.1, 0], atol=0.02)


def test_a_network_with_the_wrong_outputs_is_refused():
    with pytest.raises(InputError, match=r"shape \(1, 2\) .* gave \(1, 5\)"):
        Trainer(DQN(network=nn.Dense(5)), envs.make("purerl/CartPole-v1"))
