"""An agent's name, its object and a subclass are one agent, and steps on any batch teach it."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purerl
from purerl import DQN, PPO, SAC, Batch, Spec, Trainer, envs
from purerl.agents.base import algorithms
from purerl.agents.state import obs_moments
from purerl.config.resolve import resolve
from tests.helpers import KEY, SPEC

NAMES = ["a2c", "a3c", "crossq", "dqn", "iqn", "ppo", "pqn", "rainbow", "recurrentppo", "sac"]
NAMES += ["qrdqn", "simbav2", "td3", "tqc"]
CARTPOLE = envs.make("purerl/CartPole-v1", 8)
PIXELS = Spec.with_choices(2, obs_shape=(4, 84, 84), obs_dtype="uint8")


@pytest.mark.parametrize("name", NAMES)
def test_the_name_the_object_and_a_subclass_have_the_same_settings(name):
    kind = algorithms()[name]
    task = "purerl/Swingup-v0" if hasattr(kind, "num_critics") else "purerl/CartPole-v1"
    keys, env = {"env": task, "steps": 7_000}, envs.make(task, 8)
    named = resolve(name, keys)
    assert resolve(kind(), keys) == named
    for each in (kind, type("Own", (kind,), {"abstract": True})):
        assert resolve(each(), keys).agent.items() == named.agent.items()
        assert Trainer(each().absolute(7_000), env).agent.items() == named.agent.items()


def test_a_given_setting_wins_even_if_it_is_the_fields_own_default():
    for agent in (
        PPO(normalize_obs=False),
        PPO().replace(normalize_obs=False),
        dataclasses.replace(PPO(normalize_obs=False), gamma=0.5),
        jax.tree.map(lambda x: x, PPO(normalize_obs=False)),
    ):
        assert agent != PPO()
        found = agent.for_task(CARTPOLE)
        assert (found.normalize_obs, found.normalize_rewards) == (False, True)
        assert dataclasses.replace(found, lam=0.5).for_task(PIXELS) == found.replace(lam=0.5)
    assert not PPO().without_task_defaults().for_task(CARTPOLE).normalize_obs
    assert "normalize_obs" not in repr(PPO())


def test_the_kind_of_task_decides():
    assert DQN().for_task(SPEC).td_loss == "squared"
    assert [PPO().for_task(spec).eval_policy for spec in (SPEC, PIXELS)] == ["greedy", "sampled"]


@pytest.mark.parametrize("name", ["a2c", "a3c", "dqn", "iqn", "ppo", "pqn", "qrdqn", "rainbow"])
def test_images_get_the_compact_torso_where_it_fits_and_a_run_that_a_laptop_can_finish(name):
    kind = algorithms()[name]
    small = Spec.with_choices(2, obs_shape=(4, 10, 10), obs_dtype="uint8")
    assert [kind().for_task(spec).torso for spec in (PIXELS, small)] == ["compact", "auto"]
    assert kind.task_defaults["pixels"]["steps"] <= 5_000_000


def test_only_a_built_in_network_defaults_to_muon():
    own = DQN(network=purerl.networks.QNetwork(purerl.networks.MLP(), 2))
    optimizers = [agent.for_task(PIXELS).optimizer.config_name() for agent in (DQN(), own)]
    assert optimizers == ["muon", "adam"]


def test_qr_dqns_defaults_for_images_are_the_atari_preset():
    assert resolve("qrdqn", {"env": "Pong-v5"}).agent == resolve("atari-cpu", {}).agent


def test_an_object_overrides_only_what_it_was_given_of_a_preset():
    preset = resolve("ppo-lunarlander", {})
    assert resolve("ppo-lunarlander", {"agent": PPO(epochs=3)}).agent == preset.agent.replace(
        epochs=3
    )


def test_the_objects_own_methods_use_the_tasks_settings():
    agent, obs = DQN(), jnp.ones((3, 1))
    state = jax.jit(agent.init, static_argnums=1)(KEY, SPEC)
    assert state.params["params"]["actions"]["kernel"].shape == (128, 2)
    chex.assert_trees_all_close(
        jax.jit(DQN.values)(agent.for_task(SPEC), state, obs),
        jax.jit(lambda agent, *given: agent.values(*given))(agent, state, obs),
    )


def test_the_tasks_warm_up_leaves_a_short_run_time_to_learn():
    keys = {"env": "purerl/CartPole-v1", "steps": 3_000}
    assert resolve("dqn", keys).agent.warmup == DQN().absolute(3_000).for_task(SPEC).warmup == 1_500
    assert resolve("dqn", keys | {"agent.warmup": 4_000}).agent.warmup == 4_000


def test_numbers_stay_leaves():
    def rate(value):
        return Trainer(PPO(learning_rate=value), CARTPOLE).agent.learning_rate

    assert jax.vmap(rate)(jnp.array([1.0, 2.0])).tolist() == [1, 2]


def test_a_loop_of_unknown_length_never_stops_learning():
    assert Trainer(PPO(), CARTPOLE).agent.learning_rate(10**9) == pytest.approx(1e-4)


def test_a_subclass_may_have_its_own_post_init():
    class Checked(PPO):
        abstract = True

        def __post_init__(self):
            super().__post_init__()
            assert self.epochs < 99

    assert Checked().for_task(SPEC).epochs == 8
    with pytest.raises(AssertionError):
        Checked(epochs=99)


def own_batch(mean=0.0):
    obs = np.float32(mean + np.arange(8)[:, None])
    return Batch(obs, np.zeros(8, int), np.ones(8, "f"), np.full(8, 0.5, "f"), obs)


@pytest.mark.parametrize(("steps_each", "syncs"), [(0, 4), (1, 1), (4, 4), (8, 8)])
def test_updates_move_the_target_network_while_steps_stand_still(steps_each, syncs):
    agent = DQN(widths=[], target_period=20, updates_per_step=0.25)
    state, update = agent.init(KEY, SPEC), jax.jit(agent.update)
    first = state.target_params
    for _ in range(20):
        state, _ = update(state.replace(steps=state.steps + steps_each), own_batch())
    assert state.syncs == syncs
    with pytest.raises(AssertionError):
        chex.assert_trees_all_equal(state.target_params["params"], first["params"])


def test_own_batches_fill_the_normaliser_and_end_the_random_warm_up():
    spec = dataclasses.replace(SPEC, discrete=False, action_shape=(1,))
    agent, batch = SAC(widths=[2]), own_batch(100)._replace(action=np.zeros((8, 1), "f"))
    state = agent.init(KEY, spec)
    assert agent.warming_up(state)
    state, _ = jax.jit(agent.update)(state, batch)
    assert obs_moments(state).mean == 103.5
    assert not agent.warming_up(state)


def test_values_from_own_batches_keep_their_units_online():
    agent = PPO(widths=[], rollout_length=4, epochs=1)
    trainer = Trainer(agent, CARTPOLE)
    state, rollout = trainer.collect(trainer.init(KEY))
    train, _ = jax.jit(lambda s: agent.update(s, agent.batch(s, rollout)))(state.train)
    assert obs_moments(train).rows == 32
    assert trainer.step(state.replace(train=train))[0].train.return_moments.rows == 0


def test_a_state_that_was_given_no_seed_still_follows_the_key():
    class Table(purerl.PQN):
        abstract = True

        def init(self, key, spec):
            params = jax.tree.map(lambda x: self.gamma * x, super().init(key, spec).params)
            return self.new_state(purerl.TrainState, params, spec)

    keys = jax.random.split(KEY)
    assert len({str(Table(widths=[]).init(key, SPEC).seed) for key in keys}) == 2
    trainer = Trainer(Table(widths=[], gamma=0, weight_init="he"), CARTPOLE)  # all weights are 0
    assert len({str(trainer.init(key).train.seed) for key in keys}) == 2


def test_dqns_biases_start_as_pytorchs():
    layers = DQN(widths=[400]).init(KEY, SPEC).params["params"]
    assert 0.9 < np.abs(layers["torso"]["Dense_0"]["bias"]).max() <= 1
    assert 0 < np.abs(layers["actions"]["bias"]).max() <= 1 / 20
