"""What a user overrides or sets takes effect, or a warning says that it cannot.

To show that of everything, programs are traced and not run: a method or a number matters if the
results still depend on it once dead code is removed.
"""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.interpreters.partial_eval import dce_jaxpr

import purerl
from purerl import InputError, Trainer
from purerl.agents import off_policy
from purerl.agents.base import algorithms, values_with
from purerl.jax_utils import repeat, zeros_like
from purerl.loops import fused
from purerl.loops.state import rollout_shapes
from purerl.settings import Settings
from tests.agents.small import AGENTS, REPLAY, each_agent, env_for
from tests.data.test_training import corridor
from tests.helpers import KEY

# These are for users to call, so a run does not.
TOOLS = {"add_params", "features", "reset_optimizer", "without_task_defaults"}
# tests/data shows what these do.
NEED_DATA = {"with_data", "data_share"}
# test_hindsight.py shows what these do.
NEED_GOALS = {"goal_shaping", "goal_motion_bonus", "hindsight", "hindsight_share", "hindsight_goal"}
# tests/structured/test_games.py shows what these do.
NEED_GAMES = {"per_group", "self_play", "pool_size"}
OF_MEMORY = ("cell", "memory_size", "sequence_length", "burn_in")
# These report on an agent, and are no part of what it learns.
REPORTS = {"values", "vitals", "value_metrics", "refresh_rollout"}


def public_methods(kind):
    methods = inspect.getmembers(kind, inspect.isfunction)
    plumbing = set(vars(Settings)) - {"validate"}
    return {name for name, _ in methods if name[0] != "_"} - plumbing - TOOLS - NEED_DATA


def numbers(agent):
    """The settings that are leaves."""
    marked = jax.tree.map(lambda _: ..., agent)
    return {name for name, value in marked.items() if ... in jax.tree.leaves(value)}


def nudged(tree, amount):
    def nudge(leaf):
        if not isinstance(leaf, jax.Array) or jax.dtypes.issubdtype(
            leaf.dtype, jax.dtypes.prng_key
        ):
            return leaf
        return leaf ^ (amount > 0) if leaf.dtype == bool else leaf * (1 + amount).astype(leaf.dtype)

    return jax.tree.map(nudge, tree)


def with_every_method_overridden(agent, refused):
    """Each scales its arrays by a number of its own. Also returns which gave any, by name."""
    kind, called = type(agent), {}

    def override(name):
        def method(self, *arguments, **named):
            result = getattr(kind, name)(self, *arguments, **named)
            amount = self.nudges[name]
            if name in ("absolute", "schedules", "for_task"):  # they give settings
                called[name] = False
                return result
            called[name] = any(isinstance(x, jax.Array) for x in jax.tree.leaves(result))
            return nudged(result, jnp.asarray(amount))

        return method

    methods = {name: override(name) for name in public_methods(kind) - {*refused}}
    nudges = dict.fromkeys([*methods, "nothing"], 0.0)
    own = type("Own", (kind,), methods | {"__annotations__": {"nudges": dict}, "abstract": True})
    return own(**dict(agent.items()), nudges=nudges), called


def a_whole_run(agent):
    """The parameters that training leads to, and all else that a run asks of an agent."""
    trainer = Trainer(agent.absolute(100), env_for(agent))
    state, _ = trainer.step(trainer.init(KEY))
    state, metrics = trainer.step(trainer.restart(state))
    train, obs, memory = state.train, state.actor.timestep.obs, state.actor.memory
    return train.params, (
        metrics,
        agent.act(train, obs, KEY, memory, "eval"),
        values_with(agent, train, obs, None),
        agent.vitals(train, state.replay, obs),
        agent.refresh_rollout(train, zeros_like(rollout_shapes(agent, state))),
    )


@each_agent
def test_every_method_and_every_number_matters(agent, monkeypatch):
    # JAX takes all inputs of these for live, so they give way to what it can see through.
    monkeypatch.setattr(jax, "device_put", lambda tree: tree)
    for module in (fused, off_policy):
        monkeypatch.setattr(module, "repeat", lambda _, body, carry: repeat(2, body, carry))
    unused = agent._unused(env_for(agent).spec).keys()  # test_own_changes.py has their refusal
    own, called = with_every_method_overridden(agent, unused)
    program, shapes = jax.make_jaxpr(a_whole_run, return_shape=True)(own)

    def reaching(outputs):
        used = dce_jaxpr(program.jaxpr, outputs)[1]
        return jax.tree.unflatten(jax.tree.structure(own), used)

    params, rest = (len(jax.tree.leaves(part)) for part in shapes)
    learnt, anything = (
        reaching([True] * params + [False] * rest),
        reaching([True] * (params + rest)),
    )
    assert not anything.nudges["nothing"]
    switched_off = {name for name, on in agent._switches().items() if not getattr(agent, on)}
    for name in public_methods(type(agent)) - unused:
        if called[name]:
            assert (anything if name in REPORTS else learnt).nudges[name], name
    for name in numbers(agent) - NEED_GOALS - unused - switched_off:
        assert all(jax.tree.leaves(getattr(anything, name))), name


@pytest.mark.parametrize("kind", [purerl.BC, purerl.IQL, purerl.ReBRAC])
def test_every_number_of_an_offline_agent_matters(kind):
    data = purerl.read_data(corridor(continuous=True))
    trainer = Trainer(kind(widths=[4]).absolute(100), data=data)
    agent, state = trainer.agent, trainer.init(KEY)

    def learn(agent):
        return agent.learn(state.train, state.replay, None, KEY)[0].params

    program = jax.make_jaxpr(learn)(agent)
    used = dce_jaxpr(program.jaxpr, [True] * len(program.out_avals))[1]
    used = jax.tree.unflatten(jax.tree.structure(agent), used)
    idle = {name for name in numbers(agent) if not all(jax.tree.leaves(getattr(used, name)))}
    assert idle == numbers(agent) & agent._unused(data.spec).keys()


class Critic(nn.Module):
    outputs: int = 1

    @nn.compact
    def __call__(self, obs, action):
        return nn.Dense(self.outputs)(jnp.hstack([obs, action]))


# Another value for each setting that is no number, or that sets a shape. A flag is flipped.
OTHER = {
    **{"optimizer": "sgd", "param_groups": {"bias": {"optimizer": "sgd"}}, "max_grad_norm": 1.0},
    **{"torso": nn.Dense(3), "widths": [5], "activation": "elu", "compute_dtype": "bfloat16"},
    **{"rollout_length": 2, "capacity": 32, "warmup": 2, "batch_size": 2, "max_batch_size": 8},
    **{"updates_per_step": 1, "n_step": 2, "new_priority": "td_error", "td_loss": "squared"},
    **{"atoms": 4, "initial_noise": 0.1, "target_entropy": 0.0},
    **{"shared_torso": True, "std": "state", "initial_std": 0.5, "eval_policy": "sampled"},
    **{"epochs": 2, "value_clip_range": 0.1, "max_kl": 0.1, "cell": "lstm", "memory_size": 3},
    **{
        "workers": 4,
        "weight_init": "he",
        "noise_span": 4,
        "warmup_span": 4,
        "num_critics": 3,
        "critic_widths": [5],
    },
    **{"policy_delay": 4, "quantiles": 6, "dropped_quantiles": 1, "acting_quantiles": 3},
    **{"renorm_warmup": 5, "min_return": -3.0, "max_return": 3.0, "exploration_bonus": 0.1},
    **{"mean_limit": 1.0, "anchor_weight": 1.0, "sequence_length": 2, "burn_in": 1},
}


def programs(agent, env):
    """As text, the cheapest to trace first."""
    spec = env.spec
    first, state = jax.make_jaxpr(lambda: agent.init(KEY, spec), return_shape=True)()
    yield str(first)
    obs, memory = jnp.zeros((4, *spec.obs_shape)), agent.init_memory(spec, 4)
    acting, (action, *_) = jax.make_jaxpr(
        lambda state: agent.act(state, obs, KEY, memory, "eval"), return_shape=True
    )(state)
    yield str(acting)
    yield str(jax.make_jaxpr(lambda state: agent.act(state, obs, KEY, memory))(state))

    def learn(state):
        def rows(tree, count):
            return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), tree)

        length, timestep = agent.rollout_length, jax.eval_shape(env.reset, KEY)[1]
        extras = jax.eval_shape(agent.act, state, obs, KEY, memory)[2]
        rollout = purerl.Rollout(
            rows(timestep, length + 1), *rows((action, extras), length), memory
        )
        return agent.learn(state, agent.init_replay(state, 4), rollout, KEY)

    yield str(jax.make_jaxpr(learn)(state))


@each_agent
@pytest.mark.long
def test_every_other_setting_changes_a_program(agent):
    env = env_for(agent)
    before = list(programs(agent, env))
    assert list(programs(agent.replace(), env)) == before
    for name, value in agent.items():
        if name in (numbers(agent) | NEED_GOALS | NEED_DATA | NEED_GAMES) - {"optimizer"}:
            continue
        if name in OF_MEMORY and not getattr(agent, "cell", None):  # the next test has those
            continue
        if name == "image_features":  # tests/sb3 has images
            continue
        if name in ("layer_norm", "weight_init") and agent.torso == "simba":  # which refuses them
            continue
        if name == "network":
            other = agent.replace(widths=[5]).make_network(env.spec)
            changes = {"network": other}
        elif name == "critic_networks":
            changes = {name: [Critic(getattr(agent, "quantiles", getattr(agent, "atoms", 1)))]}
        elif name == "n_step_rewards":  # it acts on a schedule, and test_dqn.py shows how
            continue
        else:
            changes = {name: not value if isinstance(value, bool) else OTHER[name]}
        after = programs(agent.replace(**changes), env)
        assert any(old != new for old, new in zip(before, after, strict=True)), name


@pytest.mark.parametrize("kind", [purerl.DQN, purerl.SAC, purerl.TQC])
@pytest.mark.long
def test_every_setting_of_a_memory_changes_a_program(kind):
    agent = kind(**REPLAY, cell="gru").without_task_defaults()
    env = env_for(agent)
    before = list(programs(agent, env))
    for name in OF_MEMORY:
        after = programs(agent.replace(**{name: OTHER[name]}), env)
        assert any(old != new for old, new in zip(before, after, strict=True)), name


@each_agent
def test_networks_for_each_group_are_refused_on_a_task_with_one_agent(agent):
    with pytest.raises(InputError, match="only one group"):
        agent.replace(per_group=True).init(KEY, env_for(agent).spec)


def test_every_agent_is_held_to_it():
    own = {kind for kind in algorithms().values() if kind.__module__.startswith("purerl.")}
    assert set(map(type, AGENTS)) == {kind for kind in own if not kind.offline}
