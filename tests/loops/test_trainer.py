import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import DQN, InputError, RunError, Trainer, envs, evaluate
from purerl.loops import state as shared
from purerl.loops.checks import size_in_bytes
from purerl.optimizers import SGD
from purerl.schedules import Linear
from purerl.system import hardware
from tests.counters import Counter
from tests.helpers import KEY

AGENT = DQN(widths=[8], warmup=16, capacity=400, rollout_length=4, batch_size=8, target_period=50)
LOOPS = [("purerl/CartPole-v1", "fused"), ("CartPole-v1", "fused"), ("CartPole-v1", "pipelined")]


def run(trainer, *chunks, key=KEY):
    state = trainer.init(key)
    for rounds in chunks:
        state, metrics = trainer.step(state, rounds)
    return state, metrics


@pytest.mark.long
@pytest.mark.parametrize(("env", "loop"), LOOPS)
def test_a_seed_fixes_every_bit_whatever_the_chunks(env, loop):
    trainer = Trainer(AGENT, envs.make(env, 4), loop=loop, lag=int(loop == "pipelined"))
    whole, split = run(trainer, 30)[0], run(trainer, 1, 7, 22)[0]
    chex.assert_trees_all_equal((whole.train, whole.replay), (split.train, split.replay))
    assert whole.train.updates == (30 - 1 - trainer.lag) * 4
    assert (run(trainer, 30, key=jax.random.key(1))[0].replay.frame != whole.replay.frame).any()


@pytest.mark.parametrize(("env", "loop"), LOOPS)
def test_steps_do_not_recompile_and_spend_only_the_replay(env, loop, compilations):
    trainer = Trainer(AGENT, envs.make(env, 4), loop=loop, lag=int(loop == "pipelined"))
    old, _ = run(trainer, 3)
    kept = jax.device_get(old.train.params)
    compilations.clear()
    new, _ = trainer.step(trainer.step(old, 11)[0])
    assert not compilations
    assert old.replay.frame.is_deleted()
    chex.assert_trees_all_equal(old.train.params, kept)
    assert new.train.updates > old.train.updates


@pytest.mark.parametrize("env", ["purerl/CartPole-v1", "CartPole-v1", Counter])
def test_the_pipelined_loop_without_lag_computes_what_the_fused_one_does(env):
    fused, pipelined = (
        run(Trainer(AGENT, envs.make(env, 4), loop=loop, lag=0), 12)[0]
        for loop in ("fused", "pipelined")
    )
    chex.assert_trees_all_close(
        (fused.train, fused.replay, fused.actor.episodes),
        (pipelined.train, pipelined.replay, pipelined.actor.episodes),
        atol=1e-5,
    )


def test_a_hastily_compiled_start_is_the_usual_one():
    trainer = Trainer(AGENT, envs.make("purerl/CartPole-v1", 4))
    chex.assert_trees_all_close(
        trainer.init(KEY).train, jax.jit(trainer.init)(KEY).train, atol=1e-6
    )


@pytest.mark.long
def test_with_a_lag_the_actor_is_exactly_one_round_behind():
    class Stamped(DQN):
        def act(self, state, obs, key, memory=None, mode="train"):
            return super().act(state, obs, key)[0], memory, jnp.full(len(obs), state.updates)

    trainer = Trainer(
        Stamped(**dict(AGENT.items())),
        envs.make("CartPole-v1", 4, simulator="envpool"),
        loop="pipelined",
        lag=1,
    )
    state, _ = run(trainer, 6)
    assert (state.pending.extras == state.train.updates - 4).all()


@pytest.mark.parametrize("loop", ["fused", "pipelined"])
def test_memory_is_carried_and_cleared_after_an_episode(loop):
    class Counting(DQN):
        def init_memory(self, spec, num_envs):
            return jnp.zeros(num_envs)

        def act(self, state, obs, key, memory=None, mode="train"):
            return jnp.zeros(len(obs), int), memory + 1, memory

    trainer = Trainer(Counting(rollout_length=5), envs.make("purerl/ProbeTimeLimit-v0"), loop=loop)
    _, rollout = trainer.collect(trainer.collect(trainer.init(KEY))[0])
    assert rollout.extras[:, 0].tolist() == [1, 2, 3, 0, 1]
    assert rollout.memory == 1


@pytest.mark.long
def test_the_replay_rebuilds_the_very_stacks_that_breakout_showed(monkeypatch):
    env = envs.make("Breakout-v5", 2, max_episode_steps=25)
    agent = DQN(torso="mlp", widths=[], capacity=200, rollout_length=3, updates_per_step=0)
    trainer = Trainer(agent, env)
    state = trainer.init(KEY)
    shown, simulator = [state.actor.timestep], state.actor.env.simulator
    receive = simulator.recv
    monkeypatch.setattr(simulator, "recv", lambda: shown.append(receive()) or shown[-1])
    state, _ = trainer.step(state, 20)
    assert trainer.loop == "pipelined"
    obs, last = np.stack([t.obs for t in shown]), np.stack([t.last for t in shown])
    batch, valid = state.replay.get(jnp.arange(120), 0.99), ~last[:-1].reshape(-1)
    assert (~valid).sum() == 4
    np.testing.assert_array_equal(batch.valid, valid)
    np.testing.assert_array_equal(batch.obs, obs[:-1].reshape(120, 4, 84, 84))
    np.testing.assert_array_equal(batch.next_obs[valid], obs[1:].reshape(120, 4, 84, 84)[valid])


@pytest.mark.long
@pytest.mark.parametrize("prioritized", [False, True])
def test_learning_never_copies_a_large_replay(prioritized):
    agent = DQN(capacity=50_000, prioritized=prioritized, new_priority="td_error", n_step=3)
    trainer = Trainer(agent, envs.make("purerl/Catch-v0", 8))
    state = jax.eval_shape(trainer.init, KEY)
    rollout = jax.eval_shape(trainer.collect, state)[1]
    arguments = agent, state.train, state.replay, rollout, KEY, state.faults
    if prioritized:
        program = shared.learn_program.usual.lower(*arguments)
    else:
        program = trainer._loop._chunk.usual.lower(
            agent, state.replace(replay=None), state.replay, 1
        )
    use = program.compile().memory_analysis()
    extra = use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    assert extra < 0.2 * size_in_bytes(state.replay)


def test_a_single_environments_replay_is_not_copied_in_each_round():
    agent = AGENT.replace(capacity=77_776)
    trainer = Trainer(agent, envs.make("purerl/CartPole-v1", 1))
    state = jax.eval_shape(trainer.init, KEY)
    program = trainer._loop._chunk.usual.lower(agent, state.replace(replay=None), state.replay, 1)
    lines = [line for line in program.compile().as_text().splitlines() if "[77777," in line]
    assert lines
    assert not any(" copy(" in line for line in lines)


@pytest.mark.long
def test_episodes_are_logged_whole_across_rounds():
    trainer = Trainer(AGENT, envs.make(Counter, 2))
    state, metrics = run(trainer, 5)
    episodes = trainer.episodes(state)
    assert episodes.returns.tolist() == episodes.lengths.tolist() == [5] * 6
    assert episodes.steps.tolist() == [10, 10, 22, 22, 34, 34]
    assert (metrics["episodes"], metrics["return_mean"]) == (6, 5)
    assert trainer.episodes(state, since=4).steps.tolist() == [34, 34]


def test_scores_are_unclipped():
    agent = DQN(torso="mlp", widths=[], capacity=400, rollout_length=200)
    trainer = Trainer(agent, envs.make("SpaceInvaders-v5", max_episode_steps=200))
    state, rollout = trainer.collect(trainer.init(KEY))
    steps = rollout.timesteps
    assert trainer.episodes(state).returns[0] == steps.raw_reward.sum() > steps.reward.sum()


@pytest.mark.parametrize("fault", ["reward", "observation"])
def test_a_nan_from_the_environment_is_named_with_its_step(fault):
    trainer = Trainer(AGENT, envs.make(Counter, 2, options={"fault": fault, "at": 5}))
    with pytest.raises(RunError, match=f"Counter gave a NaN or infinite {fault} at step 10"):
        trainer.check(run(trainer, 9)[0])


def test_an_overflowing_step_counter_is_an_error():
    trainer = Trainer(AGENT, envs.make(Counter, 2))
    state = trainer.init(KEY)
    state = state.replace(train=state.train.replace(steps=jnp.int32(2**31 - 12)))
    state, _ = trainer.collect(state)
    trainer.check(state)
    with pytest.raises(RunError, match="overflowed"):
        trainer.check(trainer.collect(state)[0])


@pytest.mark.long
def test_divergence_is_found_in_the_parameters():
    agent = AGENT.replace(optimizer=SGD(), learning_rate=1e20, td_loss="squared")
    trainer = Trainer(agent, envs.make("purerl/CartPole-v1", 4))
    with pytest.raises(RunError, match="parameter became NaN or infinite at step 32"):
        trainer.check(run(trainer, 9)[0])


@pytest.mark.long
def test_whole_runs_vmap_over_seeds_and_learning_rates_and_compile_once(compilations):
    env = envs.make("purerl/CartPole-v1", 4)

    @jax.jit
    def params(key, rate):
        return run(Trainer(AGENT.replace(learning_rate=rate), env), 6, key=key)[0].train.params

    keys, rates = jax.random.split(KEY, 2), np.float32([1e-3, 1e-2])
    alone = params(keys[1], rates[1])
    compilations.clear()
    many = jax.jit(jax.vmap(params))(keys, rates)
    assert len(compilations) == 1
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1], many), alone, atol=1e-5)


def test_refusals_come_before_any_compilation(compilations):
    cartpole = envs.make("CartPole-v1", 4)
    with pytest.raises(InputError, match="actions are continuous"):
        Trainer(AGENT, envs.make("Pendulum-v1"))
    with pytest.raises(InputError, match="epsilon: the function is traced"):
        Trainer(AGENT.replace(epsilon=lambda step: 1.0 if step < 5 else 0.1), cartpole)
    with pytest.raises(InputError, match="lag of at most 0"):
        Trainer(AGENT, cartpole, lag=1)
    with pytest.raises(InputError, match="less than the 16 steps of one round"):
        Trainer(AGENT.replace(capacity=10), cartpole)
    with pytest.raises(InputError, match=r"needs 7,07\d\.\d GB, but the \w+ has [\d.,]+ GB free"):
        Trainer(DQN(capacity=10**9), envs.make("Pong-v5"))
    assert not compilations


def test_a_replay_has_to_fit_the_containers_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("100000000\n")
    with pytest.raises(InputError, match=r"needs 0\.\d GB, but the CPU has 0\.1 GB free"):
        Trainer(DQN(capacity=10**7), envs.make("CartPole-v1"))
    (tmp_path / "memory.max").write_text("max\n")
    assert hardware.free_memory() > 1e8


@pytest.mark.long
def test_the_pixel_task_is_learnt_through_the_pipelined_loop():
    agent = DQN(
        gamma=0.9,
        widths=[128],
        layer_norm=True,  # without it, an occasional seed misses one of the 18 starts for good
        learning_rate=Linear(1e-3, 0, over=900 * 32),  # at a constant rate the policy flickers
        batch_size=32,
        updates_per_step=0.125,
        n_step=3,
        capacity=5_000,
        target_period=400,
        epsilon=Linear(1, 0.2, over=8_000),
    ).without_task_defaults()
    trainer = Trainer(agent, envs.make("purerl/Catch-v0", 32), loop="pipelined")
    state, _ = run(trainer, 900)
    assert trainer.lag == 1
    assert "Conv_0" in state.train.params["params"]["torso"]
    assert (
        evaluate(agent, state.train, envs.make("purerl/Catch-v0", 50), KEY, 200).returns.mean()
        > 0.9
    )
