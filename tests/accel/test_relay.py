"""Many rounds on a simulator as one program, against a program for each part of each round."""

import gc
import subprocess
import sys
import threading

import chex
import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from purerl import DQN, TD3, RunError, Trainer, envs
from purerl._accel.cpu import relay
from tests.accel.test_convolution import _on_the_cpu  # noqa: F401
from tests.helpers import KEY

SMALL = {"widths": [8], "warmup": 8, "capacity": 400, "rollout_length": 2, "batch_size": 8}


@pytest.mark.long
@pytest.mark.parametrize(
    ("agent", "name", "simulator"),
    [(DQN(**SMALL), "CartPole-v1", "envpool"), (TD3(**SMALL), "Pendulum-v1", "gymnasium")],
    ids=["envpool", "gymnasium"],
)
def test_it_learns_what_separate_programs_do(monkeypatch, agent, name, simulator):
    def trained():
        trainer = Trainer(agent, envs.make(name, 2, simulator=simulator), loop="fused")
        state, metrics = trainer.step(trainer.init(KEY), 37)
        relayed = trainer._loop._chunk.jitted()._cache_size()
        return relayed, (state.train, state.replay, state.actor.episodes, metrics)

    relayed, found = trained()
    monkeypatch.setenv("PURERL_DISABLE", "relay")
    plain, wanted = trained()
    assert (relayed, plain) == (1, 0)
    assert found[0].updates > 30
    chex.assert_trees_all_close(found, wanted, rtol=1e-3, atol=1e-4)


def test_an_error_ends_the_steps_and_leaves_the_replay_with_whole_rounds(monkeypatch):
    calls, step = [], CartPoleEnv.step

    def failing(self, action):
        calls.append(action)
        if len(calls) == 6:
            raise ValueError("worn out")
        return step(self, action)

    env = envs.make("CartPole-v1", 1, simulator="gymnasium")
    trainer = Trainer(DQN(**SMALL), env, loop="fused")
    state = trainer.init(KEY)
    monkeypatch.setattr(CartPoleEnv, "step", failing)
    with pytest.raises(RunError, match="worn out"):
        trainer.step(state, 40)
    assert len(calls) == 6
    assert trainer._salvage_replay(state).added == 4


def test_only_stock_environments_are_known_to_run_no_jax():
    def wrapped():
        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformObservation(env, jax.numpy.tanh, None)

    assert envs.make("CartPole-v1", 1, simulator="gymnasium").core.free_of_jax
    assert not envs.make(wrapped, 1).core.free_of_jax


def test_a_slot_serves_its_own_function_and_is_used_again_once_that_is_gone():
    shape = jax.ShapeDtypeStruct((2,), np.int32)

    def adding(number):
        def add(operands, results):
            results[0][...] = operands[0] + number

        return relay.for_function(add, [shape], [shape])

    def run(slot):
        return jax.jit(lambda x: slot([shape], x)[0])(np.int32([1, 2])).tolist()

    gc.collect()
    first, second = adding(10), adding(20)
    assert (run(first), run(second)) == ([11, 12], [21, 22])
    number = first.number
    del first
    gc.collect()
    assert (third := adding(30)).number == number
    assert run(third) == [31, 32]


def test_each_call_sees_its_own_buffers_and_the_state_that_its_thread_had_before():
    shape, local, calls = jax.ShapeDtypeStruct((2,), np.int32), threading.local(), []

    def double(operands, results):
        calls.append((threading.get_ident(), hasattr(local, "seen")))
        local.seen, results[0][...] = True, 2 * operands[0]

    slot = relay.for_function(double, [shape], [shape])
    run = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, x: slot([shape], x)[0], x))
    results = [run(np.int32([i, 1])) for i in range(3)]  # all are alive, so none shares a buffer
    assert np.array(results).tolist() == [[0, 256], [256, 256], [512, 256]]
    assert sum(not seen for _, seen in calls) == len({thread for thread, _ in calls})


@pytest.mark.long
def test_another_process_finds_the_program_in_the_cache_and_gets_the_same(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    script = """if True:
        import jax, purerl
        trainer = purerl.Trainer(purerl.A2C(widths=[4]), purerl.envs.make("CartPole-v1", 2))
        print(trainer.step(trainer.init(jax.random.key(0)), 20)[1]["loss"])
    """
    losses = [subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)]
    assert losses[0] == losses[1]
    assert len(list(tmp_path.glob("jit__rounds-*-cache"))) == 1
