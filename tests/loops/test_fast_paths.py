"""Each of the pipelined loop's and the GPU's fast paths computes what its plain form does."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import DQN, PPO, PQN, InputError, TimeStep, Trainer, envs, train
from purerl._accel import programs
from purerl.agents import off_policy
from purerl.jax_utils import staged
from purerl.loops import overlap
from purerl.loops.packing import Rows, pack, unpack
from purerl.system import fast_paths
from tests.helpers import KEY, play

DQN_ = DQN(widths=[8], warmup=16, capacity=400, rollout_length=4, batch_size=8, target_period=50)
LONG = {"widths": [8], "rollout_length": 4, "epochs": 2, "batch_size": 4}


@pytest.fixture
def trained(monkeypatch):
    def train(agent, disabled="", chunks=(5,), **arguments):
        monkeypatch.setenv(fast_paths.VARIABLE, disabled)
        trainer = Trainer(
            agent,
            envs.make("CartPole-v1", 4, **{"simulator": "envpool"} | arguments),
            loop="pipelined",
            lag=1,
        )
        state = trainer.init(KEY)
        for rounds in chunks:
            state, metrics = trainer.step(state, rounds)
        return state.train, state.replay, state.actor.episodes, state.pending, metrics

    return train


def test_packing_keeps_every_leaf_and_copies_no_large_one():
    tree = {
        "floats": [jnp.arange(6.0).reshape(2, 3), jnp.float32(7), jnp.zeros((0, 2))],
        "fragile": jnp.array([-0.0, 1e-42]),
        "others": (jnp.arange(-1, 2), jnp.array([True, False]), jnp.uint8(255), None),
        "weak": [jnp.asarray(0.5), jnp.asarray(-3)],
        "keys": [KEY, jax.random.split(KEY, 3), jax.random.key(1, impl="rbg")],
        "apart": [jnp.ones(10_000), jnp.full(2, 0.5), jnp.ones(2, jnp.bfloat16)],
    }
    (packed,) = pack(tree)
    assert len(jax.tree.leaves(packed)) == 1 + 3
    assert pack(tree)[0].layout is packed.layout
    (back,) = unpack(packed)
    assert all(a is b for a, b in zip(back["apart"], tree["apart"], strict=True))
    assert jax.tree.map(jax.typeof, back) == jax.tree.map(jax.typeof, tree)
    for each in (back, tree):
        each["keys"] = list(map(jax.random.key_data, each["keys"]))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.tobytes() == b.tobytes(), back, tree))


def test_floats_alone_are_joined_and_split_with_no_arithmetic():
    tree = [jnp.ones((64, 64)), jnp.array([-0.0, 1e-42]), jnp.asarray(0.5), jnp.arange(3)]
    (packed,) = pack(tree, join="floats")
    assert len(jax.tree.leaves(packed)) == 2
    (back,) = unpack(packed)
    assert [(jax.typeof(x), x.tobytes()) for x in back] == [
        (jax.typeof(x), x.tobytes()) for x in tree
    ]
    assert jax.jit(unpack).lower(packed).compile().cost_analysis().get("flops", 0) < 10


def test_a_time_step_survives_as_bytes():
    random = np.random.default_rng(0)
    frame = random.integers(256, size=(3, 2, 5, 3), dtype=np.uint8)[:, -1]
    reward = random.normal(size=3).astype(np.float32)
    timestep = TimeStep(frame, reward, -reward, reward > 0, {"lives": np.int32([[1, -2]] * 3)})
    rows = Rows(timestep)
    step, views = rows.blank(3)
    for view, leaf in zip(views, jax.tree.leaves(timestep), strict=True):
        view[...] = leaf
    chex.assert_trees_all_equal(jax.jit(rows.from_bytes)(step), timestep)


@pytest.mark.long
def test_packing_changes_no_result(trained):
    chex.assert_trees_all_close(trained(DQN_), trained(DQN_, "packing"), atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("groups", [1, 2])
def test_finishing_and_beginning_in_one_call_changes_no_result(groups, trained):
    joined, apart = (trained(DQN_, "", chunks, env_groups=groups) for chunks in ([5], [1] * 5))
    chex.assert_trees_all_equal(joined[:4], apart[:4])


@pytest.mark.parametrize(
    "agent", [PPO(**LONG, normalize_rewards=True), PQN(**LONG)], ids=["ppo", "pqn"]
)
@pytest.mark.long
def test_learning_beside_a_long_rollout_gives_what_learning_at_once_does(
    agent, trained, monkeypatch
):
    calls, scan_slice = [], overlap.scan_slice
    monkeypatch.setattr(
        overlap, "scan_slice", lambda *x, **how: calls.append(1) or scan_slice(*x, **how)
    )
    plain = trained(agent, "learner_thread,slices")
    assert plain[0].updates == 4 * 8
    chex.assert_trees_all_close(trained(agent), plain, rtol=0)
    assert not calls
    sliced = trained(agent, "learner_thread")
    assert len(calls) == 4 * 4
    chex.assert_trees_all_close(sliced, plain, atol=1e-5)
    chex.assert_trees_all_equal(trained(agent, "learner_thread", (1, 3, 1))[0], sliced[0])


@pytest.mark.long
def test_a_state_is_packed_again_only_if_it_was_changed():
    trainer = Trainer(
        DQN_.replace(learning_rate=0, normalize_obs=False),
        envs.make("CartPole-v1", 4, simulator="envpool"),
        loop="pipelined",
    )
    state, _ = trainer.step(trainer.init(KEY))
    first, again = (trainer._loop.carried(trainer._agent, state) for _ in range(2))
    assert first is again
    ones = jax.tree.map(jnp.ones_like, state.train.params)
    state.train.params.update(ones)  # in place, so that the state is still the same object
    chex.assert_trees_all_equal(trainer.step(state)[0].train.params, ones)


@pytest.mark.long
def test_an_agent_with_no_scan_to_slice_learns_at_once(trained):
    chex.assert_trees_all_equal(trained(DQN_, "learner_thread")[:2], trained(DQN_)[:2])


@pytest.mark.long
def test_groups_that_take_turns_step_the_same_environments(trained):
    whole, split = (
        play(envs.make("CartPole-v1", 4, simulator="envpool", env_groups=n), 30) for n in (1, 2)
    )
    chex.assert_trees_all_equal(whole, split)
    greedy = DQN_.replace(epsilon=0, warmup=0)  # so that the groups' own keys change nothing
    chex.assert_trees_all_close(trained(greedy, env_groups=2), trained(greedy), atol=1e-6)


@pytest.mark.long
def test_each_group_draws_its_own_actions(trained):
    actions = trained(DQN_.replace(epsilon=1, warmup=0), env_groups=2)[1].action[:16]
    assert (actions[:, :2] != actions[:, 2:]).any()


def test_groups_are_refused_where_they_could_not_take_turns():
    with pytest.raises(InputError, match="env_groups is for envpool"):
        envs.make("purerl/CartPole-v1", 4, env_groups=2)
    with pytest.raises(InputError, match="multiple of env_groups"):
        envs.make("CartPole-v1", 3, env_groups=2)
    with pytest.raises(InputError, match="only in the pipelined loop"):
        Trainer(DQN_, envs.make("CartPole-v1", 4, env_groups=2), loop="fused")


@pytest.mark.long
@pytest.mark.parametrize("prioritized", [False, True])
def test_static_counts_make_the_updates_that_traced_ones_do(prioritized, monkeypatch):
    agent = DQN_.replace(warmup=25, prioritized=prioritized)  # it ends within the second round
    trainer = Trainer(agent, envs.make("purerl/CartPole-v1", 4))
    start, rollout = trainer.collect(trainer.init(KEY))

    def rounds():
        learn = jax.jit(lambda *arguments: agent.learn(*arguments))
        results = [(start.train, start.replay, None)]
        for _ in range(4):
            results.append(learn(*results[-1][:2], rollout, KEY))
        return results[1:], str(learn.trace(start.train, start.replay, rollout, KEY).jaxpr)

    traced, traced_program = rounds()
    monkeypatch.setattr(off_policy, "on_cpu", lambda: False)
    static, static_program = rounds()
    assert [int(train.updates) for train, *_ in static][::3] == [0, 9 if prioritized else 8]
    assert static_program.count("while[") == traced_program.count("while[") - 1
    chex.assert_trees_all_close(static, traced, atol=1e-6)


def test_a_gpu_keeps_xlas_defaults_unless_it_is_to_be_deterministic():
    assert programs.compiler_options("gpu") == {}
    options = programs.compiler_options("gpu", deterministic=True)
    assert options == {"xla_gpu_deterministic_ops": True}
    assert jax.jit(jnp.sin, compiler_options=options)(0.0) == 0  # an unknown one is an error


def test_an_unknown_fast_path_is_refused(monkeypatch):
    monkeypatch.setenv(fast_paths.VARIABLE, "packing, emitters")
    with pytest.raises(InputError, match="no fast path 'emitters'"):
        programs.compiler_options("cpu")


def test_options_that_xla_refuses_are_left_out(monkeypatch):
    monkeypatch.setattr(programs, "_QUICK_EMITTERS", {"xla_cpu_no_such_option": 1})
    assert programs.compiler_options("cpu") == {}


@pytest.mark.long
@pytest.mark.parametrize("loop", [{}, {"loop": "pipelined", "lag": 1}], ids=["fused", "sliced"])
def test_deterministic_reaches_every_program_that_runs_a_network(monkeypatch, loop):
    asked, jitted = {}, programs.Program.jitted

    def record(program, deterministic=False):
        if not staged():
            asked.setdefault(program.usual.__name__, set()).add(deterministic)
        return jitted(program, deterministic)

    monkeypatch.setattr(programs.Program, "jitted", record)
    monkeypatch.setenv(fast_paths.VARIABLE, "learner_thread")
    keys = {"env": "purerl/CartPole-v1", "num_envs": 4, "steps": 48, "eval.final_episodes": 1}
    train(PPO(**LONG), deterministic=True, progress=False, **keys, **loop).evaluate(1)
    plain = {name for name, flags in asked.items() if False in flags}
    assert plain <= {"_join", "_split", "_metrics", "_pure_reset", "_start", "finish"}
    learns = "scan_slice" if loop else "_rounds_in_order"
    assert {learns, "_act_packed", "_signs"} <= asked.keys() - plain
