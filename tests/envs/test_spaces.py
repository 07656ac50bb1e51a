import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import purerl
from purerl import InputError, RunError, Trainer, envs
from purerl.agents.base import algorithms
from purerl.envs.spaces import pack, spec_from_spaces
from purerl.report.plots import plot_observations
from tests.helpers import KEY, SMALL, play

NESTED = spaces.Dict(
    camera=spaces.Box(0, 255, (6, 6, 3), np.uint8),
    robot=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-9, 9, ())]),
    switches=spaces.MultiBinary(2),
    wheels=spaces.MultiDiscrete([2, 3]),
)


class Signal(gymnasium.Env):
    """One step, in which the right action is whether the robot's choice is 1."""

    def __init__(self, observations=NESTED, actions=None):
        self.observation_space, self.action_space = observations, actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        choice = self.np_random.integers(-1, 2)
        self.obs = {**EXAMPLE, "robot": (choice, self.np_random.random())}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == (self.obs["robot"][0] == 1)), True, False, {}


EXAMPLE = {
    "wheels": np.array([1, 0]),
    "camera": np.full((6, 6, 3), 51, np.uint8),
    "robot": (1, 4.5),
    "switches": np.array([0, 1], np.int8),
}


def batch_of(*rows):
    return jax.tree.map(lambda *each: np.stack(each), *rows)


def test_parts_are_scaled_made_one_hot_and_put_side_by_side():
    spec = spec_from_spaces("Signal", NESTED, spaces.Discrete(2))
    wanted = [0.2] * 108 + [0, 0, 1, 4.5, 0, 1, 0, 1, 1, 0, 0]
    for packed in (
        pack(spec, batch_of(EXAMPLE)),
        jax.jit(pack, static_argnums=0)(spec, batch_of(EXAMPLE)),
    ):
        np.testing.assert_allclose(packed, [wanted], rtol=1e-6)
    for wrong, message in (
        (EXAMPLE | {"robot": (2, 0.0)}, r"obs\['robot'\]\[0\] is \[2\], which is outside"),
        (EXAMPLE | {"wheels": np.zeros(3)}, r"obs\['wheels'\] should have shape \[B, 2\]"),
        (EXAMPLE | {"robot": np.zeros(2)}, r"no part obs\['robot'\]\[0\]"),
        ({"camera": EXAMPLE["camera"]}, r"no part obs\['robot'\]\[0\]"),
    ):
        with pytest.raises(InputError, match=message):
            pack(spec, batch_of(wrong))


@pytest.mark.long
def test_a_run_learns_from_them_and_its_policy_takes_them_as_they_come():
    agent = {
        "widths": [32],
        "warmup": 100,
        "capacity": 4_000,
        "target_period": 200,
        "learning_rate": 3e-3,
    }
    run = purerl.train(
        "dqn", env=Signal, processes=1, **SMALL | {"steps": 4_000, "num_envs": 8, "agent": agent}
    )
    assert "SmallCNN_0" in run.state.params["params"]["torso"]
    assert run.state.spec.parts[1].first == (-1,)
    obs = batch_of(*(EXAMPLE | {"robot": (choice, 0.5)} for choice in (-1, 0, 1)))
    policy, packed = purerl.load(run.export("policy.npz"), env=Signal), pack(run.state.spec, obs)
    assert policy.act(obs).tolist() == policy.act(packed).tolist() == [0, 0, 1]
    picture = plot_observations({0: packed[0]}, run.state.spec).axes[0].images[0].get_array()
    np.testing.assert_allclose(picture, EXAMPLE["camera"], atol=1)


@pytest.mark.parametrize(
    "name", [name for name, kind in algorithms().items() if "purerl." in kind.__module__]
)
@pytest.mark.parametrize("observations", [NESTED, spaces.Box(0, 255, (300, 7), np.uint8)])
def test_every_agent_can_be_traced_on_them(name, observations):
    continuous = name in ("sac", "td3", "tqc", "crossq", "simbav2", "rebrac")
    actions = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(2)
    spec = spec_from_spaces("Signal", observations, actions)
    agent, obs = algorithms()[name](), np.zeros((8, *spec.obs_shape), spec.obs_dtype)
    action = jax.eval_shape(lambda: agent.act(agent.init(KEY, spec), obs, KEY)[0])
    assert action.shape == (8, *actions.shape)


@pytest.mark.parametrize(
    ("name", "simulator", "ones", "size"),
    [("FrozenLake-v1", "envpool", 1, 16), ("Blackjack-v1", "gymnasium", 3, 45)],
)
def test_discrete_observations_of_real_simulators(name, simulator, ones, size):
    trainer = Trainer(purerl.A2C(widths=[], n_step=5), envs.make(name, 3, simulator=simulator))
    obs = trainer.collect(trainer.init(KEY))[1].timesteps.obs
    assert obs.shape == (6, 3, size)
    assert (obs.sum(axis=-1) == ones).all()


def test_a_task_with_no_time_limit_takes_one():
    assert not envs.make("CliffWalking-v1", simulator="envpool").time_limited
    steps = play(envs.make("CliffWalking-v1", max_episode_steps=3), 3)
    assert steps.last[:, 0].tolist() == [False, False, False, True]


def test_a_space_that_is_not_supported_is_named():
    with pytest.raises(InputError, match=r"obs\['mission'\] has the space Text"):
        envs.make(lambda: Signal(spaces.Dict(mission=spaces.Text(9))))


def test_an_observation_outside_its_space_ends_the_run():
    narrow = spaces.Dict(robot=spaces.Tuple([spaces.Discrete(2)]))
    with pytest.raises(RunError, match=r"failed: obs\['robot'\]\[0\] is \[-1\]"):
        play(envs.make(lambda: Signal(narrow), 16), 2)
