import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import Batch, InputError, Rainbow
from purerl.health.runs import diagnose_rows, facts_from_config
from purerl.networks import NoisyDense
from tests.helpers import KEY, SPEC, plain, rollout_of


class Table(nn.Module):
    """The same logits, for two actions and three atoms, for every observation."""

    @nn.compact
    def __call__(self, obs, key=None, draws=1):
        logits = self.param("logits", nn.initializers.zeros, (2, 3))
        return jnp.broadcast_to(logits, (len(obs), 2, 3))


def table(*probabilities):
    return {"params": {"logits": jnp.log(jnp.array(probabilities) + 1e-20)}}


@pytest.mark.parametrize(("double_q", "target"), [(True, [0, 1, 0]), (False, [0, 0, 1])])
def test_the_priority_is_the_divergence_from_the_target_networks_distribution(double_q, target):
    agent = Rainbow(network=Table(), atoms=3, min_return=0, max_return=2, double_q=double_q)
    online = [0.2, 0.3, 0.5]
    state = agent.init(KEY, SPEC).replace(
        params=table(online, [1, 0, 0]), target_params=table([1, 0, 0], [0, 0, 1])
    )
    obs, one = jnp.zeros((1, 1)), jnp.ones(1)
    batch = Batch(obs, jnp.zeros(1, int), one, one / 2, obs, weight=one / 4)
    _, metrics = jax.jit(agent.update)(state, batch)
    divergence = -np.log(np.dot(online, target))
    np.testing.assert_allclose([metrics["td_error"][0], metrics["loss"] * 4], divergence, rtol=1e-5)
    np.testing.assert_allclose(agent.values(state, obs), [[1.3, 0]], atol=1e-6)


def test_a_noisy_layer_is_a_dense_one_with_the_papers_weights():
    x, noise = jnp.array([[1.0, -2, 3, 0.5]]), jnp.array([[4.0, -1, 0.25, 9, -4, 1]])
    y, variables = NoisyDense(2).init_with_output(KEY, x, noise)
    mean = variables["params"]["mean"]
    before, after, sigma = np.array([2, -1, 0.5, 3]), np.array([-2, 1]), 0.5 / 2
    weights = mean["kernel"] + sigma * np.outer(before, after)
    np.testing.assert_allclose(y, x @ weights + mean["bias"] + sigma * after, rtol=1e-5)


@pytest.mark.long
def test_noise_differs_between_environments_and_updates_and_is_off_in_evaluation():
    agent = Rainbow(widths=[8], warmup=0)
    state, obs = jax.jit(agent.init, static_argnums=1)(KEY, SPEC), jnp.ones((200, 1))
    act = jax.jit(agent.act, static_argnames="mode")
    assert 0.1 < act(state, obs, KEY)[0].mean() < 0.9
    assert np.ptp(act(state, obs, KEY, mode="eval")[0]) == 0
    one, gradient = obs[:, 0], jax.jit(agent.gradient)
    batch = Batch(obs, one.astype(int), one, one, obs)
    first, second = (gradient(state.params, state.replace(updates=n), batch, None) for n in (0, 1))
    assert first[0]["params"]["NoisyDense_0"]["kernel_sigma"].any()
    assert first[1]["loss"] != second[1]["loss"]


def test_without_noisy_layers_the_streams_share_the_torso_and_only_epsilon_explores():
    agent = plain(Rainbow)(widths=[8], warmup=0, noisy=False, atoms=5)
    state, obs = jax.jit(agent.init, static_argnums=1)(KEY, SPEC), jnp.ones((200, 1))
    layers = state.params["params"]
    assert set(layers) == {"torso", "actions", "value"}
    assert (layers["actions"]["kernel"].shape, layers["value"]["kernel"].shape) == ((8, 10), (8, 5))
    assert np.ptp(jax.jit(agent.act)(state, obs, KEY)[0]) == 0


@pytest.mark.long
def test_evaluation_has_the_layers_noise_only_if_asked():
    agent, obs = Rainbow(widths=[8], atoms=3, initial_noise=5), jnp.ones((50, 1))
    state = agent.init(KEY, SPEC)
    for asked in (False, True):
        act = agent.replace(eval_noise=asked).act
        assert np.ptp(act(state, obs, KEY, mode="eval")[0]) == asked
        assert np.ptp(act(state, obs, KEY, mode="greedy")[0]) == 0


@pytest.mark.parametrize(("value", "found"), [(9.5, True), (-9.9, True), (8, False)])
def test_the_doctor_sees_values_that_are_pressed_against_the_support(value, found):
    rows = [{"steps": 1_000 * n, "value_mean": value} for n in range(1, 20)]
    facts = facts_from_config(
        {"agent": Rainbow(min_return=-10, max_return=10).to_config()}, images=False
    )
    ids = [finding.id for finding in diagnose_rows("", rows, facts).findings]
    assert ids == ["support-too-narrow"] * found


def test_an_empty_support_is_refused():
    with pytest.raises(InputError, match="max_return: should be above min_return, 10"):
        Rainbow(min_return=10, max_return=10)


@pytest.mark.parametrize(
    ("rewards", "gamma", "ends"),
    [
        ([1] * 100, 0.99, (0, 100)),
        ([-50] * 100, 0.9, (-500, 0)),
        ([0] * 99 + [1000], 0.9, (0, 1000 + 1.5 * 10 * 10)),  # rare, so not 10,000
        ([0] * 100, 0.99, (0, 1)),
    ],
)
def test_the_support_follows_from_the_rewards_and_the_discount(rewards, gamma, ends):
    agent = Rainbow(widths=[], gamma=gamma, atoms=3, warmup=999, rollout_length=100)
    state = agent.init(KEY, SPEC)
    state, *_ = agent.learn(state, agent.init_replay(state, 1), rollout_of(rewards), KEY)
    np.testing.assert_allclose(agent.support(state)[::2], ends, rtol=1e-4)
    assert agent.replace(min_return=-7).support(state)[0] == -7
