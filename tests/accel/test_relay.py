"""Many rounds on a simulator as one program, against a program for each part of each round."""

import gc
import subprocess
import sys
import threading
import time

import chex
import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from purerl import DQN, TD3, RunError, Trainer, envs
from purerl._accel.cpu.mailbox import Mailbox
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
        relayed = len(trainer._loop._chunk._executables)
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


class Watched(gymnasium.Wrapper):
    """Calls `each(number)` before each step."""

    def __init__(self, each):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.each, self.steps = each, 0

    def step(self, action):
        self.steps += 1
        self.each(self.steps)
        return super().step(action)


def watched(each):
    trainer = Trainer(DQN(**SMALL), envs.make(lambda: Watched(each), 1))
    assert trainer.loop == "fused"
    return trainer, trainer.init(KEY)


@pytest.mark.long
def test_a_step_runs_on_the_callers_thread_and_may_run_jax_or_take_its_time():
    threads, square = set(), jax.jit(lambda x: (x @ x).sum())

    def each(number):
        threads.add(threading.get_ident())
        if number % 10 == 0:  # large enough for XLA to use its pool of threads
            assert square(np.ones((256, 256), np.float32)) == 256**3
        time.sleep(0.06 * (number == 7))

    trainer, state = watched(each)
    slow = trainer.collect(trainer.step(state, 30)[0])[0]
    assert threads == {threading.get_ident()}
    trainer, state = watched(lambda _: None)
    quick = trainer.collect(trainer.step(state, 30)[0])[0]
    chex.assert_trees_all_equal(
        (slow.train.params, slow.replay), (quick.train.params, quick.replay)
    )


def test_ctrl_c_in_a_step_ends_the_program_and_the_trainer_goes_on():
    def each(number):
        if number == 6 and not seen:
            seen.append(number)
            raise KeyboardInterrupt

    seen = []
    trainer, state = watched(each)
    with pytest.raises(KeyboardInterrupt):
        trainer.step(state, 40)
    state = trainer.restart(state.replace(replay=trainer._salvage_replay(state)))
    assert trainer.step(state, 3)[1]["steps"] == 6


def test_an_environments_global_gaussians_do_not_depend_on_how_rounds_are_grouped():
    def drawn(*calls):
        numbers = []
        trainer, state = watched(lambda _: numbers.append(np.random.normal()))
        for rounds in calls:
            state, _ = trainer.step(state, rounds)
            trainer.env.send(state.actor.env, np.zeros(1, int))()
        return numbers

    assert drawn(3)[:6] == drawn(1, 2)[:6]


def test_environments_that_are_made_anew_need_no_new_program():
    trainer, state = watched(lambda _: None)
    state, _ = trainer.step(state)
    trainer.env.close()
    trainer.step(trainer.restart(state))
    assert len(trainer._loop._chunk._executables) == 1


def test_a_lag_or_a_missing_relay_keeps_gymnasium_in_the_pipelined_loop(monkeypatch):
    env = envs.make("CartPole-v1", 1, simulator="gymnasium")
    assert Trainer(DQN(**SMALL), env, lag=1).loop == "pipelined"
    monkeypatch.setenv("PURERL_DISABLE", "relay")
    assert Trainer(DQN(**SMALL), env).loop == "pipelined"


def test_a_slot_serves_its_own_function_and_is_used_again_once_that_is_gone():
    shape = jax.ShapeDtypeStruct((2,), np.int32)

    def run(mailbox, number):
        def add():
            mailbox.results[1][...] = mailbox.operand + number

        program = jax.jit(lambda x: mailbox.slot([shape, shape], 0 * x, x)[1])
        return mailbox.serve(lambda: program(np.int32([1, 2])).tolist(), add, 0)

    gc.collect()
    first, second = (Mailbox(shape, [shape, shape]) for _ in range(2))
    assert (run(first, 10), run(second, 20)) == (([11, 12], None), ([21, 22], None))
    number = first.slot.number
    del first
    gc.collect()
    assert (third := Mailbox(shape, [shape, shape])).slot.number == number
    assert run(third, 30) == ([31, 32], None)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_a_step_may_run_jax_on_one_core():
    script = """if True:
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import gymnasium, jax, numpy, purerl
        scale = jax.jit(lambda obs, x: obs / (x @ x).mean())
        def make():
            change = lambda obs: numpy.asarray(scale(obs, numpy.ones((256, 256), "float32")))
            env = gymnasium.make("CartPole-v1")
            return gymnasium.wrappers.TransformObservation(env, change, None)
        trainer = purerl.Trainer(purerl.A2C(widths=[], n_step=2), purerl.envs.make(make, 1))
        print(trainer.loop, trainer.step(trainer.init(jax.random.key(0)), 3)[1]["steps"])
    """
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120) == b"fused 6\n"


@pytest.mark.long
def test_another_process_finds_the_program_in_the_cache_and_gets_the_same(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    script = """if True:
        import jax, purerl
        env = purerl.envs.make("CartPole-v1", 2, simulator="envpool")
        trainer = purerl.Trainer(purerl.A2C(widths=[4]), env)
        print(trainer.step(trainer.init(jax.random.key(0)), 20)[1]["loss"])
    """
    losses = [subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)]
    assert losses[0] == losses[1]
    assert len(list(tmp_path.glob("jit__rounds*-cache"))) == 1


def test_a_resumed_program_flushes_denormals_as_xla_does_and_python_does_not():
    shape, tiny = jax.ShapeDtypeStruct((2,), np.float32), np.full(2, 1e-30, np.float32)
    box = Mailbox(shape, [shape])
    program = jax.jit(lambda x: box.slot([shape], x, x)[0] * 1e-10).lower(shape).compile()
    seen = []

    def answer():
        time.sleep(0.05)  # so that the program has suspended, and resumes on this thread
        seen.append(tiny * np.float32(1e-10))
        box.results[0][...] = tiny

    result, _ = box.serve(lambda: np.asarray(program(tiny)), answer, 0)
    np.testing.assert_array_equal(result, jax.jit(lambda x: x * 1e-10)(tiny))
    assert (seen[0] > 0).all()
    assert (tiny * np.float32(1e-10) > 0).all()
