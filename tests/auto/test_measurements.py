"""What random play tells about real simulators."""

import functools

import gymnasium
import numpy as np
import pytest

from purerl import RunError, envs
from purerl.auto import measurements
from purerl.auto.measurements import measure


@functools.cache
def measured(name):
    with envs.make(name, 16) as env:
        return measure(env, seconds=60, seed=0)


def seeing(name, kept):
    env = gymnasium.make(name)
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs * np.float32(kept), None)


def test_the_episodes_and_rewards_of_cartpole_and_mountaincar():
    pole, car = measured("CartPole-v1"), measured("MountainCar-v0")
    assert (pole.time_limit, pole.terminations, pole.usual_reward) == (500, 1, 1)
    assert pole.random_return == pytest.approx(22, abs=1.5) == pole.episode_length
    assert (car.time_limit, car.terminations, car.unusual_share) == (200, 0, 0)
    assert (car.episode_length, car.random_return) == (200, -200)


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "LunarLander-v2"])
def test_a_whole_state_has_nothing_hidden(name):
    assert measured(name).hidden_share == 0


@pytest.mark.parametrize(
    ("name", "kept"), [("CartPole-v1", [1, 0, 1, 0]), ("Pendulum-v1", [1, 1, 0])]
)
def test_missing_velocities_are_noticed(name, kept):
    with envs.make(functools.partial(seeing, name, kept), 8) as env:
        assert measure(env, seconds=60, seed=0).hidden_share == 1


def test_cells_and_goals_are_found():
    assert measured("MiniGrid-Empty-5x5-v0").cells == 7 * 7 * 3
    assert (measured("CartPole-v1").cells, measured("CartPole-v1").goal_distance) == (0, 0)
    assert measured("purerl/BitFlip-v0").goal_distance == pytest.approx(10**0.5, rel=0.05)
    assert measured("purerl/BitFlip-v0").goal_motion == 1


def test_observations_too_large_to_keep_are_no_obstacle(monkeypatch):
    monkeypatch.setattr(measurements, "_MOST_VALUES", 1)
    with envs.make("purerl/BitFlip-v0", 2) as env:
        assert measure(env, seconds=0.1, seed=0).goal_motion == 1


def test_a_nan_is_reported():
    broken = functools.partial(seeing, "CartPole-v1", [1, np.nan, 1, 1])
    with envs.make(broken, 2) as env, pytest.raises(RunError, match="NaN"):
        measure(env, seconds=0.1, seed=0)
