"""A costly environment gets subprocesses unasked, but only if it behaves the same in them."""

import importlib
import itertools
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv

from purerl import envs
from purerl.envs.gymnasium import env as gymnasium_env
from tests.helpers import KEY

SECONDS, BONUS, LOG, STEPS = 5e-4, 0.0, [], 0


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(gymnasium_env, "usable_cores", lambda: [0, 1])
    monkeypatch.setattr(gymnasium_env, "core_quota", lambda: 2)


class Costly(PendulumEnv):
    scale = 1.0

    def step(self, action):
        end = time.thread_time() + SECONDS
        while time.thread_time() < end:
            pass
        obs, reward, *rest = super().step(action)
        if self.np_random.random() < 0:
            self.rarely()
        return obs, self.scale * reward + BONUS, *rest

    def rarely(self):
        return np.random.default_rng(0).normal()


class Appends(Costly):
    def rarely(self):
        LOG.append(1)


class CountsInAGlobal(Costly):
    def rarely(self):
        global STEPS
        STEPS += 1


class CountsInItsClass(Costly):
    count = 0

    def rarely(self):
        type(self).count += 1


class DrawsFromNumPy(Costly):
    def rarely(self):
        return np.random.rand()


class DrawsFromPython(Costly):
    def rarely(self):
        return random.random()


class Prints(Costly):
    def rarely(self):
        print("rare")


class CallsAHelper(Costly):
    def rarely(self):
        return [note() for _ in range(2)]


def note():
    LOG.append(1)


def rewards(env, state, steps=3):
    action = np.ones((env.num_envs, 1), np.float32)
    return np.array([env.step(state, action)[1].reward for _ in range(steps)])


@pytest.mark.parametrize(
    "kind",
    [
        *(Appends, CountsInAGlobal, CountsInItsClass, DrawsFromNumPy, DrawsFromPython, Prints),
        *(CallsAHelper, Appends()),
        lambda log=LOG: Costly(),
    ],
)
def test_one_that_reaches_outside_itself_stays_in_this_process(kind):
    assert envs.make(kind, 4).simulator == "Gymnasium"


@pytest.mark.parametrize(
    ("microseconds", "num_envs", "shared"),
    [(45, 4, False), (55, 4, True), (10, 16, False), (10, 24, True)],
)
def test_it_is_shared_once_each_core_gets_a_tenth_of_a_millisecond(
    monkeypatch, microseconds, num_envs, shared
):
    # A real clock would test this machine's speed: Pendulum takes 15 to over 50 microseconds.
    clock = SimpleNamespace(thread_time=itertools.count(0, microseconds * 1e-6).__next__)
    monkeypatch.setattr(gymnasium_env, "time", clock)
    assert ("subprocess" in envs.make(PendulumEnv, num_envs).simulator) == shared


@pytest.mark.parametrize(
    ("kind", "wrappers"),
    [(Costly, []), (Costly(), []), (Costly, ["gymnasium.wrappers:RecordEpisodeStatistics"])],
)
def test_a_costly_one_gets_the_other_core(kind, wrappers):
    assert envs.make(kind, 4, wrappers=wrappers).simulator == "Gymnasium with 1 subprocess"
    assert envs.make(kind, 4, processes=0).simulator == "Gymnasium"
    assert envs.make(kind, 1).simulator == "Gymnasium"


def test_its_steps_are_the_same_and_follow_the_users_later_changes(monkeypatch):
    def played(processes):
        with (
            monkeypatch.context() as patch,
            envs.make(lambda: gymnasium.wrappers.TimeLimit(Costly(), 5), 4, **processes) as env,
        ):
            assert ("subprocess" in env.simulator) == (not processes)
            state, _ = env.reset(KEY)
            before = rewards(env, state, 8)
            patch.setattr(Costly, "scale", 0.0)
            patch.setitem(globals(), "BONUS", 7.0)
            return before, rewards(env, state)

    shared, alone = played({}), played({"processes": 0})
    np.testing.assert_array_equal(shared[0], alone[0])
    assert (shared[1] == 7).all()


def test_a_module_that_was_edited_or_cannot_be_found_is_not_imported_again(monkeypatch, tmp_path):
    (file := tmp_path / "edited_task.py").write_text(Path(__file__).read_text("utf-8"), "utf-8")
    os.utime(file, (0, 0))
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, "edited_task", importlib.import_module("edited_task"))
        with envs.make(task := sys.modules["edited_task"].Costly, 4) as env:
            assert "subprocess" in env.simulator
            file.write_text("raise SystemExit")
            assert rewards(env, env.reset(KEY)[0]).shape == (3, 4)
        os.utime(file, (0, 0))
    assert envs.make(task, 4).simulator == "Gymnasium"


@pytest.mark.long
def test_a_scripts_globals_and_closures_reach_its_subprocess():
    script = """import time, gymnasium, jax, numpy as np, purerl.envs.gymnasium.env
purerl.envs.gymnasium.env.usable_cores = lambda: [0, 1]
purerl.envs.gymnasium.env.core_quota = lambda: 2
LEVEL = 1.0
def main():
    extra = 10.0
    class Task(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)
        def reset(self, seed=None, options=None):
            return 0, {}
        def step(self, action):
            sum(range(100_000))
            return 0, LEVEL + extra, False, False, {}
    env = purerl.envs.make(Task, 4)
    state, _ = env.reset(jax.random.key(0))
    globals()["LEVEL"], extra = 2.0, 20.0
    print(env.simulator, env.step(state, np.zeros(4, int))[1].reward)
main()
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "Gymnasium with 1 subprocess [22. 22. 22. 22.]\n"
