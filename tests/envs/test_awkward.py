"""Gymnasium environments as people write them: awkward but legal, or broken."""

import decimal

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import purerl
from purerl import InputError, RunError, envs
from purerl.agents.base import algorithms
from tests.counters import Counter
from tests.helpers import KEY, SMALL, contents, play


class Awkward(gymnasium.Env):
    """Say which side the cue is on, for 1 or 2 steps. Every habit here is one that people have."""

    observation_space = spaces.Dict(
        cue=spaces.Box(-np.inf, np.inf, (), np.float64),
        count=spaces.Box(0, 9, (1, 1), np.int64),
        constant=spaces.Tuple([spaces.Discrete(1, start=7), spaces.Box(0, 1, (1,), bool)]),
    )

    def __init__(self, continuous=False):
        box = spaces.Box(np.float64([[10, 3]]), np.float64([[20, 3]]), dtype=np.float64)
        self.action_space = box if continuous else spaces.Discrete(2, start=-1)
        self.obs = {"count": np.zeros((1, 1), int), "constant": [7, [True]]}  # changed in place

    def reset(self, seed=None):
        super().reset(seed=seed)
        self.obs["count"][:], self.length = 0, self.np_random.integers(1, 3)
        self.obs["cue"] = float(self.np_random.choice([-1, 1]))
        return self.obs, None

    def step(self, action):
        assert self.action_space.contains(action), action
        said = action[0, 0] > 15 if action.ndim else action == 0
        if action.ndim:
            action *= 0
        reward = np.array([int(said == (self.obs["cue"] > 0))]) / self.length
        self.obs["count"] += 1
        self.obs["cue"] = float(self.np_random.choice([-1, 1]))
        over = self.obs["count"][0] == self.length
        return self.obs, reward, over, int(over[0]), {"self": self}


REPLAY = {"warmup": 64, "updates_per_step": 0.05, "batch_size": 32}
SOFT = REPLAY | {"initial_temperature": 0.02}
SETTINGS = {
    "dqn": {"warmup": 64, "updates_per_step": 0.1},
    "rainbow": {
        "warmup": 64,
        "updates_per_step": 0.05,
        "batch_size": 16,
        "atoms": 5,
        "min_return": 0,
        "max_return": 1,
    },
    "iqn": REPLAY,
    "qrdqn": REPLAY | {"quantiles": 3},
    "sac": SOFT,
    # At this rate, a policy that moved often would saturate before its critic knew anything.
    "td3": REPLAY | {"exploration_noise": 0.5, "updates_per_step": 0.25, "policy_delay": 16},
    "tqc": SOFT,
    "crossq": SOFT | {"critic_widths": [16]},
    "simbav2": SOFT | {"critic_widths": [16]},
    "pqn": {},
    "ppo": {},
    "recurrentppo": {"memory_size": 8, "shared_torso": True},
    "a2c": {},
    "a3c": {"workers": 2},
}


@pytest.mark.parametrize(
    "name",
    [k for k, kind in algorithms().items() if "purerl." in kind.__module__ and not kind.offline],
)
@pytest.mark.long
def test_every_agent_learns_an_awkward_one(name):
    length = {} if name in ("a2c", "a3c") else {"rollout_length": 8}
    agent = algorithms()[name](widths=[16], learning_rate=0.01, **length, **SETTINGS[name])
    options = {"continuous": name in ("sac", "td3", "tqc", "crossq", "simbav2", "ppo", "a3c")}
    trainer = purerl.Trainer(agent, envs.make(Awkward, 16, options=options))
    state, _ = trainer.step(trainer.init(KEY), 5000 // trainer.steps_per_round)
    env = envs.make(Awkward, 4, options=options)
    assert purerl.evaluate(agent, state.train, env, KEY, 40).returns.mean() == 1  # chance is 0.5


def changed(step=lambda *result: result, reset=lambda *result: result, **attributes):
    class Odd(Counter):
        def reset(self, **seed):
            return reset(*super().reset(**seed))

        def step(self, action):
            result = super().step(action)
            return step(*result) if self.calls > self.at else result

    return type("Odd", (Odd,), attributes)


@pytest.mark.parametrize("processes", [0, 1])
def test_results_of_other_types_mean_the_same(processes):
    def step(obs, reward, terminated, truncated, info):
        return [list(obs), decimal.Decimal(reward), np.array([terminated]), 0, None]

    ours = play(envs.make(changed(step), 2, processes=processes), 8)
    np.testing.assert_equal(ours[:4], play(envs.make(Counter, 2), 8)[:4])


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-2, 5, (2,), np.int8),
        spaces.Box(0, 1, (), np.float32),
        spaces.MultiDiscrete([[2, 3], [4, 1]]),
        spaces.MultiBinary([2, 2]),
        spaces.Discrete(1),
    ],
    ids=str,
)
def test_actions_of_odd_spaces_arrive_inside_them(space):
    env, agent = envs.make(Counter, 2, options={"actions": space}), purerl.A2C(widths=[])
    state = agent.init(KEY, env.spec)
    steps = play(env, 3, lambda now: env.spec.to_env(agent.act(state, now.obs, KEY)[0]))
    assert steps.obs[:, 0, 0].tolist() == [0, 1, 2, 3]  # and `Counter` checks each action


PIXELS = {"observation_space": spaces.Box(0, 255, (2,), np.uint8)}


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (changed(lambda o, r, t, _, i: (o, r, t, i)), "not 4 values. That is the old Gym's form"),
        (changed(lambda *_: None), "step should return .* not 1 value"),
        (changed(reset=lambda obs, _: obs), r"reset should return \(obs, info\), not array"),
        (changed(lambda o, *rest: (o[:1], *rest)), r"shape \(1,\), but .* says \(2,\)"),
        (changed(lambda o, *rest: (["a", "b"], *rest)), "should be numbers"),
        (changed(lambda o, r, *rest: (o, None, *rest)), "a single number as reward, not None"),
        (changed(lambda o, r, t, u, i: (o, r, t, i, u)), "a single number as truncated"),
        (changed(**PIXELS), "no uint8, as its space says"),
        (changed(observation_space=spaces.Dict(a=spaces.Discrete(2))), "lacks the part 'a'"),
        (changed(observation_space=None), "needs one of gymnasium.spaces as its observation_space"),
    ],
    ids=range(10),
)
def test_a_broken_one_is_named_with_the_cause_on_one_line(env, cause):
    with pytest.raises((InputError, RunError), match=f"Odd.*{cause}") as failure:
        play(envs.make(env, 2), 3)
    assert "\n" not in str(failure.value)


@pytest.mark.long
def test_a_failure_in_mid_episode_leaves_the_last_checkpoint_intact():
    env = changed(lambda *_: 1 / 0, __init__=lambda self: Counter.__init__(self, at=10**6))
    run = purerl.train("dqn", env=env, **SMALL)
    before = contents(last := run.path / "checkpoints" / "0000002048")
    env.__init__ = lambda self: Counter.__init__(self, at=32)
    with pytest.raises(RunError, match=r"The environment Odd failed\. ZeroDivisionError"):
        purerl.resume(run.path, env=env, steps=4000, progress=False)
    assert contents(last) == before
    assert purerl.load(run.path, checkpoint="latest").state.steps > 2048
