import functools
import signal
import threading

import chex
import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from purerl import DQN, InputError, RunError, Trainer, envs
from purerl.envs.gymnasium import groups
from purerl.run import signals
from tests.counters import Counter
from tests.helpers import KEY, children_with, play


def workers():
    return children_with(groups._SERVE)


@pytest.mark.long
def test_subprocesses_give_what_one_process_gives_and_end_on_close(capfd):
    def factory():  # a closure, which plain pickle could not send
        return Counter(fault="print")

    with envs.make(factory, 5, processes=2) as env:
        remote = play(env, 12)
        assert len(workers()) == 2
    assert not workers()
    out, err = capfd.readouterr()
    assert (out.count("chatter"), err.count("chatter")) == (2 * 10, 3 * 10)  # this one's, theirs
    np.testing.assert_array_equal(remote.obs, play(envs.make(factory, 5), 12).obs)


@pytest.mark.long
def test_observations_of_several_parts_are_joined_in_the_order_of_their_rows():
    def factory():
        env = gymnasium.make("Blackjack-v1")
        space = spaces.Dict(hand=env.observation_space)
        return gymnasium.wrappers.TransformObservation(env, lambda hand: {"hand": hand}, space)

    with envs.make(factory, 5, processes=1) as env:
        chex.assert_trees_all_equal(play(env, 6), play(envs.make(factory, 5), 6))


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "processes", "message"),
    [
        ("raise", 0, "the sensor fell off"),
        ("raise", 2, r"(?s)counters\.py.* in step.*the sensor fell off"),
        ("die", 4, "died with exit status 7"),
    ],
)
def test_a_failure_is_reported_and_leaves_no_process(fault, processes, message):
    env = envs.make(Counter, 4, processes=processes, options={"fault": fault, "at": 3})
    with pytest.raises(RunError, match=message):
        play(env, 5)
    assert not workers()


def test_a_failure_inside_a_compiled_loop_is_the_same_error():
    env = envs.make(Counter, 2, options={"fault": "raise", "at": 3})
    trainer = Trainer(DQN(widths=[], rollout_length=4), env, loop="fused")
    with pytest.raises(RunError, match=r"(?s)Counter failed.*the sensor fell off"):
        trainer.collect(trainer.init(KEY))


def test_an_id_registered_here_works_in_a_subprocess(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Mine-v0", Counter, max_episode_steps=2)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", spec)
    with envs.make("tests.counters:Mine-v0", processes=1) as env:
        steps = play(env, 3)
    assert steps.last[:, 0].tolist() == [False, False, True, False]
    assert (steps.discount == 1).all()


@pytest.mark.parametrize(
    ("space", "action", "total"),
    [
        (spaces.Discrete(3, start=-1), 0, -1),
        (spaces.MultiDiscrete([2, 3], start=[5, 0]), [1, 2], 8),
        (spaces.MultiBinary(3), [1, 0, 1], 2),
        (spaces.Box(np.float32([0, -np.inf]), np.float32([10, np.inf])), [0.0, 3.0], 8),
    ],
)
def test_policy_actions_arrive_inside_the_action_space(space, action, total):
    env = envs.make(functools.partial(Counter, actions=space))
    _, timestep = env.step(env.reset(KEY)[0], env.spec.to_env(jnp.array([action])))
    assert timestep.obs[0, 1] == total


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: 5, "should return a gymnasium.Env, not int"),
        (lambda: 1 / 0, "could not be made: ZeroDivisionError"),
        (lambda: Counter(actions=spaces.Text(5)), "actions of Text"),
    ],
)
def test_unusable_factories(factory, message):
    with pytest.raises(InputError, match=message):
        envs.make(factory)


def test_a_factory_that_cannot_be_pickled_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be sent to a subprocess"):
        envs.make(lambda: lock and Counter(), processes=1)


def test_a_subprocess_outlives_every_signal_on_which_its_run_saves():
    with envs.make(Counter, 1, processes=1) as env:
        state, _ = env.reset(KEY)
        for name in ("SIGINT", "SIGTERM", *signals._FROM_SCHEDULERS):
            workers()[0].send_signal(getattr(signal, name))
        assert env.step(state, np.array([0]))[1].reward == 1
