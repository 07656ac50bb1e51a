import gymnasium
import pytest

from purerl import InputError, envs
from tests.counters import Counter
from tests.helpers import play


@pytest.mark.parametrize(
    ("name", "settings", "protocol"),
    [
        ("BreakoutNoFrameskip-v4", {}, "nature"),
        ("BreakoutDeterministic-v4", {}, "nature"),
        ("Breakout-v5", {}, "nature"),
        ("Breakout-v0", {}, "machado"),
        ("ALE/Breakout-v5", {}, "machado"),
        ("ALE/Breakout-v5", {"atari": "nature"}, "nature"),
    ],
)
def test_atari_spellings(name, settings, protocol):
    env = envs.make(name, **settings)
    assert (env.name, env.protocol, env.spec.frames) == ("Breakout-v5", protocol, 4)


def test_an_id_of_ones_own_is_not_taken_for_the_atari_game(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Tetris-v0", Counter)
    monkeypatch.setitem(gymnasium.registry, "Tetris-v0", spec)
    assert envs.make("Tetris-v0").spec.obs_shape == (2,)


def test_old_spellings_of_control_tasks():
    assert envs.make("LunarLander-v2").spec == envs.make("LunarLander-v3").spec
    steps = play(envs.make("CartPole-v0"), 200, lambda t: (t.obs[:, 2:].sum(axis=1) > 0) * 1)
    assert steps.last[:, 0].tolist() == [False] * 200 + [True]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Cartpol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("purerl/Catsh-v0", {}, "Did you mean 'purerl/Catch-v0'"),
        ("no_such_module:Thing-v0", {}, "cannot be imported.*PYTHONPATH"),
        ("tests.thermostat:Thermostat", {}, "Did you mean 'tests.thermostat:Thermostat-v0'"),
        ("CartPole-v1", {"num_envs": 0}, "num_envs"),
        ("CartPole-v1", {"simulator": "gym"}, "Unknown simulator"),
        ("Pong-v5", {"options": {"frameskip": 2}}, "Did you mean 'frame_skip'"),
        ("Pong-v5", {"options": {"batch_size": 2}}, "no option 'batch_size'"),
        ("purerl/Catch-v0", {"options": {"size": 2}}, "no option 'size'"),
    ],
)
def test_refusals(name, settings, message):
    with pytest.raises(InputError, match=message):
        envs.make(name, **settings)
