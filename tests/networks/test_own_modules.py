"""Linen and NNX modules as people write them: with batch statistics, dropout and other state."""

import dataclasses
import inspect

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import purerl
from purerl import A3C, DQN, PPO, PQN, SAC, Batch, Rainbow, RecurrentPPO, Trainer, envs, networks
from purerl.distributions import TanhGaussian
from tests.helpers import KEY, SPEC

OBS = np.float32([[1], [3], [5], [7]])
BATCH = Batch(OBS, np.zeros(4, np.int32), np.ones(4), np.ones(4), OBS + 100)
CONTINUOUS = dataclasses.replace(SPEC, discrete=False, action_shape=(1,), action_low=(-1,))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, obs, train):
        calls = self.variable("counts", "calls", jnp.zeros, (), jnp.int32)
        calls.value += train
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5, name="norm")(obs)
        return nn.Dropout(0.5, deterministic=not train)(nn.Dense(16)(x))


class Count(nnx.Variable):
    pass


class NNX(nnx.Module):
    def __init__(self, inputs=1, seed=0):
        rngs = nnx.Rngs(seed)
        self.norm, self.calls = nnx.BatchNorm(inputs, momentum=0.5, rngs=rngs), Count(jnp.int32(0))
        self.layers = nnx.Sequential(nnx.Linear(inputs, 16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def __call__(self, obs):
        self.calls[...] += 1
        return self.layers(self.norm(obs))


def mean_of(params):
    return params["batch_stats"]["torso"]["norm"]["mean"]


def calls_of(params):
    return (params.get("counts") or params["nnx_state"])["torso"]["calls"]


each_kind = pytest.mark.parametrize("kind", [Linen, NNX])


@each_kind
def test_state_follows_the_batches_and_no_optimiser_touches_it(kind):
    def decaying(rate):
        return optax.adamw(rate, weight_decay=100.0)

    agent = DQN(
        torso=kind(),
        optimizer=decaying,
        double_q=True,
        tau=0.5,
        target_period=1,
        updates_per_step=4,
    )
    state, update = jax.jit(agent.init, static_argnums=1)(KEY, SPEC), jax.jit(agent.update)
    assert "batch_stats" not in str(
        [path for path, _ in jax.tree.leaves_with_path(state.opt_state)]
    )
    once, _ = update(state, BATCH)
    twice, metrics = update(once.replace(steps=jnp.int32(1)), BATCH)
    # Halfway to the mean of `obs` each time. `next_obs` is only evaluated.
    assert [mean_of(each.params) for each in (once, twice)] == [2, 3]
    assert (calls_of(twice.params), "network_state" in metrics) == (2, False)
    assert (mean_of(twice.target_params), calls_of(twice.target_params)) == (1, 1)
    skipped, _ = update(once, BATCH._replace(valid=np.zeros(4, bool)))
    chex.assert_trees_all_equal(skipped.params, once.params)


@each_kind
def test_dropout_is_drawn_anew_for_each_update_and_acting_has_none(kind):
    agent = DQN(torso=kind(), learning_rate=0)
    state = jax.jit(agent.init, static_argnums=1)(KEY, SPEC)
    loss = jax.jit(lambda n: agent.update(state.replace(updates=n), BATCH)[1]["loss"])
    assert loss(0) == loss(0) != loss(1)
    features = jax.jit(agent.features)
    assert (features(state, OBS) != 0).all()
    np.testing.assert_allclose(features(state, OBS[:1]), features(state, OBS)[:1], atol=1e-6)


def test_bare_layers_are_told_the_mode_and_one_that_cannot_be_is_refused():
    torso = nn.Sequential([nn.BatchNorm(momentum=0.5), nn.Dropout(0.5)])
    state, _ = jax.jit(lambda: (agent := DQN(torso=torso)).update(agent.init(KEY, SPEC), BATCH))()
    assert state.params["batch_stats"]["torso"]["layers_0"]["mean"] == 2
    stuck = DQN(torso=nn.BatchNorm(use_running_average=False))
    with pytest.raises(purerl.InputError, match=r"stays in training mode.*not train"):
        jax.eval_shape(lambda: stuck.values(stuck.init(KEY, SPEC), OBS))


def test_a_loss_that_bypasses_the_mode_is_refused():
    class Direct(DQN):
        abstract = True

        def loss(self, params, state, batch, targets):
            return self.make_network(state.spec).apply(params, batch.obs).sum(), {}

    agent = Direct(torso=NNX())
    with pytest.raises(purerl.InputError, match=r"Direct\.loss never updates.*networks\.apply"):
        jax.eval_shape(lambda: agent.update(agent.init(KEY, SPEC), BATCH))


@pytest.mark.parametrize("kind", [DQN, Rainbow, PQN, SAC, PPO, RecurrentPPO, A3C])
def test_every_agent_takes_an_nnx_torso(kind):
    env = envs.make("purerl/Swingup-v0" if kind is SAC else "purerl/CartPole-v1", 8)
    trainer = Trainer(kind(torso=NNX(*env.spec.obs_shape)), env)
    with np.testing.assert_no_warnings():
        state, metrics = jax.eval_shape(lambda: trainer.step(trainer.init(KEY)))
    assert "batch_stats" in str(state.train.params)
    assert {value.shape for value in metrics.values()} == {()}


def test_nnx_critics_keep_statistics_of_the_stored_actions_alone():
    class Critic(NNX):
        def __call__(self, obs, action):
            return super().__call__(jnp.hstack([obs, action]))[:, :1]

    agent = SAC(critic_networks=[Critic(2, seed) for seed in (0, 1)], widths=[2])
    batch = BATCH._replace(action=OBS / 8)
    state, _ = jax.jit(lambda: agent.update(agent.init(KEY, CONTINUOUS), batch))()
    for statistics in state.params["network"]["batch_stats"].values():
        assert statistics["norm"]["mean"].tolist() == [2, 0.25]
    with pytest.raises(purerl.InputError, match="has one NNX module twice"):
        SAC(critic_networks=[Critic()] * 2)
    with pytest.raises(purerl.InputError, match=r"should be a list, not a Critic\.$"):
        SAC(critic_networks=Critic())


def test_weights_that_a_loss_has_changed_are_still_in_training_mode():
    class Pruned(DQN):
        abstract = True

        def loss(self, params, *rest):
            halved = jax.tree.map(lambda x: x / 2, params["params"])
            return super().loss(params | {"params": halved}, *rest)

    agent = Pruned(torso=Linen(), double_q=True)
    state, _ = jax.jit(lambda: agent.update(agent.init(KEY, SPEC), BATCH))()
    assert (mean_of(state.params), calls_of(state.params)) == (2, 1)


class Soft(nnx.Module):
    """SAC's whole network, with no __call__."""

    def __init__(self):
        self.torso, self.critic = NNX(), NNX(2)

    def policy(self, obs):
        return TanhGaussian(*self.torso(obs)[:, :2, None].swapaxes(0, 1))

    def q(self, obs, action):
        return self.critic(jnp.hstack([obs, action]))[:, :2].T


def test_an_nnx_module_goes_wherever_a_linen_one_does():
    agent, batch = SAC(network=Soft()), BATCH._replace(action=OBS / 8)
    state, _ = jax.jit(lambda: agent.update(agent.init(KEY, CONTINUOUS), batch))()
    means = jax.tree.map(np.ndarray.tolist, jax.device_get(state.params["network"]["batch_stats"]))
    assert [means[part]["norm"]["mean"] for part in ("torso", "critic")] == [[2], [2, 0.25]]
    assert jax.eval_shape(agent.features, state, OBS).shape == (4, 16)

    module = NNX()
    _, variables = jax.jit(lambda: networks.init(networks.QNetwork(module, 2), KEY, OBS))()
    kernel = variables["params"]["torso"]["layers"]["layers"]["0"]["kernel"]
    sizes = (np.sort(np.abs(x), None) for x in (kernel, module.layers.layers[0].kernel[...]))
    np.testing.assert_array_equal(*sizes)
    assert module.calls[...] == 0


@pytest.mark.long
def test_an_nnx_run_is_saved_resumed_and_exported_with_its_state():
    agent = DQN(torso=NNX(4), warmup=64, capacity=500).without_task_defaults()
    keys = {"env": "purerl/CartPole-v1", "doctor": False, "progress": False}
    keys |= {"eval": {"every": 0, "final_episodes": 1}}
    whole, half = (purerl.train(agent, steps=steps, **keys) for steps in (256, 128))
    with pytest.raises(purerl.InputError, match=r"agent\.torso: was the Python object NNX"):
        purerl.load(half.path)
    resumed = purerl.resume(half.path, steps=256, agent=agent, progress=False)
    chex.assert_trees_all_equal(resumed.state, whole.state)
    assert calls_of(whole.state.params) == whole.state.updates == 48
    exported, obs = purerl.load(whole.export("policy.npz"), agent=agent), np.ones((2, 4))
    np.testing.assert_array_equal(exported.values(obs), whole.values(obs))


@pytest.mark.parametrize("flag", ["train", "training", "is_training"])
def test_an_nnx_modules_own_mode_argument_is_filled_in(flag):
    def call(self, *inputs, **mode):
        return self.norm(*inputs, use_running_average=not mode.get(flag, False))

    self, inputs, _ = inspect.signature(call).parameters.values()
    mode = inspect.Parameter(flag, inspect.Parameter.KEYWORD_ONLY, default=False)
    call.__signature__ = inspect.Signature([self, inputs, mode])
    agent = DQN(torso=type("Told", (NNX,), {"__call__": call})())
    state, _ = jax.jit(lambda: agent.update(agent.init(KEY, SPEC), BATCH))()
    assert mean_of(state.params) == pytest.approx(0.5 * BATCH.obs.mean())


class TwoLayers(nnx.Module):
    def __init__(self, **options):
        self.first, self.second = (nnx.Linear(n, 8, rngs=nnx.Rngs(n), **options) for n in (1, 8))

    def __call__(self, obs):
        return self.second(nnx.relu(self.first(obs)))


def first_weights(module, seed):
    return jax.jit(DQN(torso=module).init, static_argnums=1)(jax.random.key(seed), SPEC).params[
        "params"
    ]["torso"]


def test_an_nnx_modules_untrained_layers_follow_the_seed_and_trained_ones_are_kept():
    module = TwoLayers()
    module.first.bias[...] = jnp.linspace(-1, 1, 8)  # as training leaves it
    one, again, other = (first_weights(module, seed) for seed in (0, 0, 1))
    chex.assert_trees_all_equal(one, again)
    np.testing.assert_array_equal(other["first"]["kernel"], module.first.kernel[...])
    assert not np.allclose(one["second"]["kernel"], other["second"]["kernel"])
    sizes = (np.sort(np.abs(x), None) for x in (one["second"]["kernel"], module.second.kernel[...]))
    np.testing.assert_array_equal(*sizes)


def test_an_orthogonal_layer_stays_orthogonal():
    module = TwoLayers(kernel_init=nnx.initializers.orthogonal())
    kernel = first_weights(module, 0)["second"]["kernel"]
    assert not np.allclose(kernel, module.second.kernel[...])
    np.testing.assert_allclose(kernel.T @ kernel, np.eye(8), atol=1e-5)


@pytest.mark.parametrize(("train", "drops"), [(None, True), (True, True), (False, False)])
def test_the_mode_is_an_argument_within_a_loss_and_training_is_refused_outside(train, drops):
    dropout, ones = nn.Sequential([nn.Dense(64), nn.Dropout(0.5)]), np.ones((1, 1), np.float32)
    _, variables = networks.init(dropout, KEY, ones)

    class Dropping(purerl.Agent):
        abstract = True

        def loss(self, params, state, batch):
            outputs = networks.apply(dropout, params, ones, train=train)
            return outputs.sum(), {"dropped": (outputs == 0).any()}

    state = Dropping().new_state(purerl.TrainState, variables, SPEC)
    assert Dropping().gradient(variables, state, None)[1]["dropped"] == drops
    with pytest.raises(purerl.InputError, match="only within an agent's loss"):
        networks.apply(dropout, variables, ones, train=True)
