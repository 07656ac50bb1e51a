import json

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.utils.env_checker import check_env

from purerl import InputError, check
from tests.helpers import command
from tests.thermostat import Thermostat


def changed(function, space=None):
    return lambda: wrappers.TransformObservation(gymnasium.make("CartPole-v1"), function, space)


class Faulty(Thermostat):
    def __init__(self, fault):
        self.fault, self.shared = fault, np.zeros(2)

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=0 if self.fault == "fixed seed" else seed)
        self.elapsed = 0
        if self.fault == "own generator":
            self.inside += np.random.default_rng().normal()
        if self.fault == "seeds a global generator":
            if seed is not None:
                np.random.seed(seed)
            self.inside += np.random.random()
        return obs if self.fault == "old reset" else (obs, info)

    def step(self, action):
        obs, reward, *_ = super().step(0 * action if self.fault == "deaf" else action)
        self.elapsed, self.shared[:] = self.elapsed + 1, obs
        reward *= {"huge reward": 1e5, "NaN reward": np.nan}.get(self.fault, 1)
        over, limit = self.elapsed == 30, self.fault == "limit"
        obs = self.shared if self.fault == "in place" else obs
        return obs, reward, over and limit, over and not limit, {}


ANYWHERE = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
FAULTS = {
    "fixed seed": "seed-ignored",
    "own generator": "seed-ignored",
    "old reset": "broken-environment",
    "NaN reward": "broken-environment",
    "deaf": "actions-have-no-effect",
    "huge reward": "wild-scale",
    "limit": "time-limit-as-termination",
    "in place": "observation-reused",
}


def ids(env):
    return [finding.id for finding in check.env(env, raises=False).findings]


@pytest.mark.parametrize(("fault", "found"), FAULTS.items())
def test_a_fault_is_the_only_finding(fault, found):
    assert ids(lambda: Faulty(fault)) == [found]


@pytest.mark.parametrize(
    ("factory", "found"),
    [
        (changed(lambda obs: 0 * obs), "observations-blank"),
        (changed(lambda obs: np.float32([1, 2, 0, 0])), "observations-frozen"),
        (changed(lambda obs: 30 * obs), "observation-outside-space"),
        (changed(lambda obs: 1e6 * obs, ANYWHERE), "wild-scale"),
        (changed(lambda obs: 1e-6 * obs), "wild-scale"),
    ],
)
def test_faulty_observations(factory, found):
    assert ids(factory) == [found]


@pytest.mark.parametrize(
    "env",
    [
        Faulty("none"),
        Faulty("seeds a global generator"),
        lambda: wrappers.FrameStackObservation(
            wrappers.FlattenObservation(gymnasium.make("CliffWalking-v1")), 2
        ),
        "FrozenLake-v1",
        "Blackjack-v1",
        "CliffWalking-v1",
        "MountainCar-v0",
        "Pong-v5",
        "purerl/Catch-v0",
        "purerl/ProbeAction-v0",
        "LunarLander-v2",
        lambda: wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1")),
        lambda: wrappers.FrameStackObservation(
            gymnasium.make("Acrobot-v1"), 3, padding_type="zero"
        ),
    ],
)
def test_healthy_environments_have_no_finding(env):
    assert ids(env) == []


def test_a_wider_dtype_within_a_dict_is_harmless_and_a_passed_bound_is_not():
    def nested(bound):
        space = gymnasium.spaces.Dict(a=gymnasium.spaces.Box(-bound, bound, (4,)))
        inner = gymnasium.make("CartPole-v1")
        return wrappers.TransformObservation(inner, lambda obs: {"a": np.float64(obs)}, space)

    assert ids(lambda: nested(99)) == []
    assert ids(lambda: nested(0.1)) == ["observation-outside-space"]


def test_an_end_that_the_observation_shows_is_part_of_the_task():
    def with_clock():
        return wrappers.TimeAwareObservation(wrappers.TimeLimit(Faulty("limit"), 99))

    assert ids(with_clock) == ids(lambda: wrappers.NormalizeObservation(with_clock())) == []


@pytest.mark.long
def test_the_command(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from gymnasium import make, register, wrappers\n"
        "print('chatter')\n"
        "def mine(): return wrappers.TransformReward(make('Pendulum-v1'), lambda r: 1e6 * r)\n"
        "register('Mine-v0', mine)\n"
    )
    result = command("doctor", "mine:Mine-v0", "--json")
    assert result.returncode == 1
    (finding,) = json.loads(result.stdout)["findings"]
    assert finding.keys() == {"id", "message", "evidence", "cause", "fix"}
    with pytest.raises(InputError, match="Did you mean 'CartPole-v1'"):
        check.env("CartPool-v1")


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_the_probes_are_gymnasium_environments():
    names = [name for name in gymnasium.registry if name.startswith("purerl/Probe")]
    assert len(names) == 10
    for name in names:
        check_env(gymnasium.make(name).unwrapped)
    env = gymnasium.make("purerl.check:purerl/ProbeTimeLimit-v0")
    env.reset()
    assert [env.step(0)[1:4] for _ in range(3)] == [(1, False, False)] * 2 + [(1, False, True)]
