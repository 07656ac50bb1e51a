"""The changes that researchers make to an agent, each run and shown to take effect."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import purerl
from purerl import A2C, A3C, DQN, PPO, PQN, Rainbow, Trainer
from purerl.agents.contract import overrides
from purerl.agents.off_policy import OffPolicyAgent
from purerl.agents.on_policy import ActorCriticAgent
from purerl.config.resolve import resolve
from tests.agents.small import AGENTS, ENVS, EPOCHS, NORMALIZED, REPLAY, each_agent, env_for
from tests.helpers import KEY, SPEC

SMALL = {type(agent): agent for agent in AGENTS}


def subclass(agent, **members):
    return type("Own", (type(agent),), members | {"abstract": True})(**dict(agent.items()))


def trained(agent, rounds=6):
    trainer = Trainer(agent, env_for(agent))
    return trainer.step(trainer.init(KEY), rounds)


@pytest.mark.parametrize(
    "agent",
    [DQN(**REPLAY), PPO(**NORMALIZED, **EPOCHS, max_kl=1e-7), A3C(**NORMALIZED, workers=2)],
    ids=["dqn", "ppo", "a3c"],
)
@pytest.mark.long
def test_an_update_of_ones_own_makes_the_same_steps_and_may_change_any_field(agent):
    def update(self, state, batch):
        state, metrics = type(agent).update(self, state, batch)
        return state.replace(seed=state.seed + 1), {**metrics, "own": jnp.float32(2)}

    agent = agent.without_task_defaults()
    assert not overrides(agent, "update", "descend", "sample", "targets")
    (plain, _), (state, metrics) = trained(agent), trained(subclass(agent, update=update))
    chex.assert_trees_all_close(state.train.params, plain.train.params, atol=1e-6)
    assert (state.train.seed - plain.train.seed).tolist() == [plain.train.updates] * 2
    assert plain.train.updates > 0
    assert metrics["own"] == 2


@pytest.mark.parametrize(
    "agent", [SMALL[PPO], SMALL[purerl.RecurrentPPO]], ids=["ppo", "recurrent"]
)
def test_a_policy_of_ones_own_is_the_one_that_acts(agent):
    def policy(self, *arguments):
        gaussian, value = type(agent).policy(self, *arguments)
        return gaussian._replace(mean=gaussian.mean * 0 + 0.25), value

    own, spec = subclass(agent, policy=policy), env_for(agent).spec
    greedy = jax.jit(lambda: own.act(own.init(KEY, spec), spec.blank_obs(), KEY, None, "greedy")[0])
    assert greedy() == 0.25


def test_rainbow_explores_on_values_of_ones_own():
    own = subclass(SMALL[Rainbow], values=lambda self, *given: Rainbow.values(self, *given) + 100)
    assert jax.jit(lambda: own.explore(own.init(KEY, SPEC), SPEC.blank_obs(), KEY)[0])().min() > 80


def test_a_default_without_an_annotation_takes_effect():
    class Patient(DQN):
        abstract = True
        gamma, batch_size = 0.5, 7

    assert (Patient().gamma, Patient().batch_size, Patient(gamma=0.25).gamma) == (0.5, 7, 0.25)
    with pytest.raises(purerl.InputError, match="gamma: should be less"):
        Patient(gamma=2)


def test_the_bases_for_new_algorithms_still_learn():
    members = {name: vars(A2C)[name] for name in ("policy_loss", "improve")} | {"abstract": True}
    on_policy = type("Own", (ActorCriticAgent,), members)(widths=[])
    assert jax.eval_shape(functools.partial(trained, on_policy))[1].keys() > {"policy_loss"}
    off_policy = subclass(SMALL[DQN], learn=OffPolicyAgent.learn)
    assert jax.eval_shape(functools.partial(trained, off_policy))[1].keys() > {"loss"}


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (DQN(alpha=0.9), "agent.alpha has no effect, since agent.prioritized is false"),
        (DQN(network=nn.Dense(2), widths=[3]), "agent.widths has no effect, since agent.network"),
        (DQN(torso=nn.Dense(2), layer_norm=True), "agent.layer_norm has no effect"),
        (PPO(initial_std=0.5), "agent.initial_std has no effect, since actions are discrete"),
        (subclass(PPO(), warming_up=lambda *_: True), "Own.warming_up is never called"),
        (subclass(PPO(), learning_rte=1.0), "overrides nothing. Did you mean 'learning_rate'"),
    ],
)
def test_what_cannot_take_effect_is_refused(agent, message):
    with pytest.raises(purerl.InputError, match=message):
        Trainer(agent, ENVS[0])
    with pytest.raises(purerl.InputError, match=message):
        resolve(agent, {"env": "purerl/CartPole-v1"})


def test_a_presets_settings_an_ablation_and_what_a_subclass_reads_are_accepted():
    config = resolve("dqn-cartpole-per", {"agent.prioritized": False})
    assert not config.make_trainer(ENVS[0]).agent.prioritized
    assert Trainer(DQN(alpha=0.9, prioritized=False), ENVS[0]).agent.alpha == 0.9
    reading = subclass(DQN(), weight=lambda self: self.alpha).replace(alpha=0.9)
    assert Trainer(reading, ENVS[0]).agent.weight() == 0.9
    with pytest.raises(purerl.InputError, match=r"agent\.beta has no effect"):
        resolve("dqn-cartpole", {"agent.beta": 0.9})


@pytest.mark.parametrize("loop", ["fused", "pipelined"])
def test_an_assigned_agent_takes_over_as_far_as_the_state_allows(loop, compilations):
    agent = DQN(**REPLAY).without_task_defaults()
    trainer = Trainer(agent, ENVS[0], loop=loop)
    state, _ = trainer.step(trainer.init(KEY), 6)

    def moves():
        nonlocal state
        before, (state, _) = state.train.params, trainer.step(state, 6)
        return float(optax.tree.norm(optax.tree.sub(state.train.params, before))) > 0

    assert moves()
    compilations.clear()
    trainer.agent = agent.replace(learning_rate=0)
    assert not moves()
    assert set(compilations) <= {"jit(_join)"}  # which only packs the state
    for other in (agent.replace(widths=[5]), SMALL[purerl.IQN], agent.replace(capacity=32)):
        trainer.agent = agent
        assert moves()
        trainer.agent = other
        with pytest.raises(purerl.InputError, match=r"cannot take over.*trainer\.init"):
            moves()
    assert len(jax.eval_shape(trainer.init, KEY).replay.last) < len(state.replay.last)


def test_an_assigned_agent_may_be_of_another_kind():
    trainer = Trainer(SMALL[A2C], ENVS[1])
    state = trainer.init(KEY)
    trainer.agent = PPO(**NORMALIZED, **EPOCHS, optimizer="rmsprop")
    assert trainer.steps_per_round == 16
    assert "clip_fraction" in jax.eval_shape(trainer.step, state)[1]
    with pytest.raises(purerl.InputError, match="jitted around this trainer"):
        trainer.agent = SMALL[A2C]
    with pytest.raises(purerl.InputError, match=r"trainer\.env cannot change"):
        trainer.env = ENVS[0]
    assert trainer.env is ENVS[1]


def test_each_group_of_parameters_has_its_own_optimiser_and_rate():
    over_the_run = {"type": "linear", "start": 0.5, "end": 0, "over": 1, "unit": "run"}
    groups = {"value": {"optimizer": "sgd", "learning_rate": over_the_run}}
    groups |= {"policy": {"learning_rate": 0}}
    agent = A2C(widths=[2], optimizer="adam", max_grad_norm=None, param_groups=groups)
    agent = agent.without_task_defaults().absolute(10)
    assert A2C.from_config(agent.to_config()) == agent

    @jax.jit
    def changes():
        state = agent.init(KEY, SPEC).replace(steps=jnp.int32(5))
        new, _ = agent.descend(state, optax.tree.ones_like(state.params), 1)
        return optax.tree.sub(state.params, new.params)["params"]

    for name, step in {"torso": 7e-4, "policy": 0, "value": 0.25, "value_torso": 0.25}.items():
        for leaf in jax.tree.leaves(changes()[name]):
            np.testing.assert_allclose(leaf, step, atol=1e-6)
    with pytest.raises(purerl.InputError, match=r"param_groups\.critic: has no.*value_torso"):
        Trainer(A2C(param_groups={"critic": {}}), ENVS[0])
    with pytest.raises(purerl.InputError, match=r"param_groups\.value\.lr: unknown key"):
        A2C(param_groups={"value": {"lr": 1}})


@each_agent
def test_a_loss_can_have_a_key_features_and_parameters_of_its_own(agent):
    def shapes(key):
        state = agent.add_params(agent.init(key, spec := env_for(agent).spec), head=jnp.ones(3))
        state.with_params(state.params)
        return (
            agent.features(state, spec.blank_obs()),
            state.loss_key(),
            state.params["extra"]["head"],
        )

    features, key, head = jax.eval_shape(shapes, KEY)
    assert (features.ndim, key.dtype, head.shape) == (2, KEY.dtype, (3,))


def test_a_losss_key_follows_the_seed_and_the_update():
    @jax.jit
    def draw(seed, updates):
        state = PQN(widths=[]).init(jax.random.key(seed), SPEC).replace(updates=updates)
        return jax.random.normal(state.loss_key())

    assert len({float(draw(*pair)) for pair in [(0, 0), (0, 0), (0, 1), (1, 0)]}) == 3
