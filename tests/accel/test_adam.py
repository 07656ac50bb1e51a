"""Adam as one kernel, against optax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import DQN, PPO, SAC, TD3
from purerl._accel.cpu import adam
from purerl.optimizers import Adam, RAdam, RMSProp
from purerl.schedules import Linear
from tests.accel.test_convolution import _on_the_cpu  # noqa: F401
from tests.agents.test_td3 import BOX
from tests.helpers import KEY, SPEC

COUNTS = np.array([3, 0, 5, 5, 0, 1, 2])  # of valid rows; with none, nothing moves


def descended(agent, state, size=1.0):
    """After a step for each of `COUNTS`, down gradients that follow the parameters."""

    def step(state, count):
        grads = jax.tree.map(lambda x: size * jnp.cos(7 * x + count), state.params)
        state, norm = agent.descend(state, grads, count)
        return state.replace(steps=state.steps + 1), norm

    return jax.lax.scan(step, state, COUNTS)


def both_ways(monkeypatch, function, *arguments):
    fast = jax.jit(lambda *given: function(*given)).lower(*arguments)
    monkeypatch.setenv("PURERL_DISABLE", "cpu_kernels")
    plain = jax.jit(lambda *given: function(*given)).lower(*arguments)
    assert adam.ADAM not in plain.as_text()
    found, wanted = (form.compile()(*arguments) for form in (fast, plain))
    chex.assert_trees_all_equal_dtypes(found, wanted)
    chex.assert_trees_all_close(found, wanted, rtol=1e-3, atol=2e-6)
    return fast.as_text()


@pytest.mark.parametrize(
    ("agent", "spec"),
    [
        (PPO(widths=[37], learning_rate=Linear(1e-2, 0, over=9), max_grad_norm=0.5), SPEC),
        (TD3(widths=[5], policy_delay=3, optimizer=Adam(b1=0.5, b2=0.9, eps=0.1)), BOX),
        (SAC(widths=[8], torso="simba", num_critics=1), BOX),
    ],
    ids=["clipped", "delayed", "projected"],
)
def test_the_parameters_and_the_whole_optimiser_state_are_optaxs(monkeypatch, agent, spec):
    state = jax.jit(agent.init, static_argnums=1)(KEY, spec)
    assert adam.ADAM in both_ways(monkeypatch, descended, agent, state)


@pytest.mark.long
def test_under_vmap_and_when_differentiated(monkeypatch):
    agent = DQN(widths=[33], optimizer=Adam(eps=0.1))
    state = agent.init(KEY, SPEC)

    def reached(rate, size):
        params = descended(agent.replace(learning_rate=rate), state, size)[0].params
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(params))

    def sweep(rates, sizes):
        grid = jax.vmap(jax.vmap(reached, (0, None)), (None, 0))
        return grid(rates, sizes), jax.vmap(jax.grad(reached))(rates, sizes)

    assert adam.ADAM in both_ways(monkeypatch, sweep, jnp.array([0.01, 0.03]), jnp.array([1, 0.2]))


@pytest.mark.parametrize(
    "settings", [{"optimizer": RAdam()}, {"param_groups": {"actions": {"learning_rate": 0.1}}}]
)
def test_any_other_optimiser_runs_as_it_is(monkeypatch, settings):
    agent = DQN(widths=[4], **settings)
    assert adam.ADAM not in both_ways(monkeypatch, descended, agent, agent.init(KEY, SPEC))


@pytest.mark.parametrize("other", [{"optimizer": RMSProp()}, {"widths": [3]}])
def test_the_state_of_another_optimiser_or_network_is_an_error(other):
    agent = DQN(widths=[8])
    strangers = agent.replace(**other).init(KEY, SPEC).opt_state
    state = agent.init(KEY, SPEC).replace(opt_state=strangers)
    with pytest.raises((AttributeError, TypeError, ValueError)):  # optax's
        jax.eval_shape(descended, agent, state)


def test_the_earlier_state_is_not_written_over():
    agent = DQN(widths=[40])
    before = jax.tree.map(np.array, state := agent.init(KEY, SPEC))
    for descend in (agent.descend, jax.jit(agent.descend)):
        new, _ = descend(state, jax.tree.map(jnp.ones_like, state.params), jnp.int32(1))
        assert new.updates == 1
        chex.assert_trees_all_equal(state, before)
