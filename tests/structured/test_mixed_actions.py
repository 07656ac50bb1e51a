import dataclasses
import itertools

import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest
import scipy.stats
from gymnasium import spaces

import purerl
from benchmarks.scores.structured_tasks import Ferry
from purerl import InputError
from purerl.agents import soft_choices
from purerl.distributions import Gaussian, Hybrid, TanhHybrid, kl_divergence
from tests.helpers import KEY, tiny

ACTIONS = spaces.Dict(
    aim=spaces.Box(2, 4, (2,), np.float64),
    rest=spaces.Tuple([spaces.Box(0, 1, ()), spaces.Discrete(3, start=5)]),
    switches=spaces.MultiBinary(2),
)
SAC = {"widths": [4], "warmup": 8, "batch_size": 4, "capacity": 64}


class Strict(gymnasium.Env):
    """Fails on an action outside its space or its mask, which allows only 6 and 7."""

    observation_space, action_space, masked = spaces.Box(0, 1, (1,)), ACTIONS, False

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def action_masks(self):
        return np.array([0, 1, 1, 1, 1, 1, 1])

    def step(self, action):
        assert action in self.action_space
        assert not (self.masked and action["rest"][1] == 5)
        return np.ones(1, np.float32), action["aim"].sum() + action["rest"][1], True, False, {}


class Masked(Strict):
    masked = True


def test_an_action_is_packed_with_its_discrete_parts_first():
    env = purerl.envs.make(Strict, 1)
    assert (env.spec.choices, env.spec.action_shape, env.spec.mixed) == ((3, 2, 2), (6,), True)
    action = env.spec.to_env(np.array([[2.0, 0, 1, -1, 3, 0]]))
    assert action.tolist() == [[7, 0, 1, 2, 4, 0.5]]
    nested = {"aim": [[2, 3]], "rest": ([0.5], [6]), "switches": [[0, 1]]}
    rewards = [env.step(env.reset(KEY)[0], each)[1].reward.item() for each in (action, nested)]
    assert rewards == [13, 11]


@pytest.mark.parametrize(("algorithm", "agent"), [("ppo", {}), ("sac", SAC)])
@pytest.mark.long
def test_a_run_takes_only_legal_actions_and_gives_them_nested(algorithm, agent):
    run = tiny(Masked, algorithm=algorithm, action_mask=True, agent={"widths": [4], **agent})
    obs, mask = np.zeros((3, 1), np.float32), np.tile([0, 0, 1, 1, 0, 0, 1], (3, 1)) > 0
    action = purerl.load(run.export("policy.npz"), env=Masked).act(obs, mask=mask)
    assert jax.tree.map(lambda rows: rows[0, ...], action) in ACTIONS
    assert (action["rest"][1].tolist(), action["switches"].tolist()) == ([7] * 3, [[0, 1]] * 3)
    session = onnxruntime.InferenceSession(run.export("policy.onnx"))
    aim, choice = session.run(["action.aim", "action.rest.1"], {"obs": obs, "action_mask": mask})
    assert np.allclose(aim, action["aim"], atol=1e-5)
    assert choice.tolist() == [7] * 3


@pytest.mark.long
def test_sac_with_no_continuous_part_is_written_as_onnx(capfd):
    run = tiny("purerl/CartPole-v1", algorithm="sac", agent=SAC | {"widths": [32]})
    obs = np.random.default_rng(0).normal(0, 5, (32, 4)).astype(np.float32)
    (action,) = onnxruntime.InferenceSession(run.export("policy.onnx")).run(
        ["action"], {"obs": obs}
    )
    assert action.tolist() == run.act(obs).tolist()
    assert set(action) == {0, 1}
    assert "Removing initializer" not in capfd.readouterr().err


def test_nested_actions_of_one_kind_are_that_kind():
    both = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])
    spec = purerl.envs.spec_from_spaces("Task", Strict.observation_space, both)
    assert (spec.discrete, spec.choices, spec.mixed) == (True, (2, 3), False)


@pytest.mark.parametrize("algorithm", ["dqn", "td3", "tqc", "crossq", "simbav2"])
def test_other_agents_refuse_mixed_actions(algorithm):
    with pytest.raises(InputError, match="are mixed"):
        tiny(Ferry(), algorithm=algorithm, agent={})


def test_the_hybrid_distribution_is_the_product_of_its_parts():
    logits = np.log([[[0.25, 0.75]]])
    policy = Hybrid(logits, np.array([[1.0]]), np.log([[2.0]]))
    gaussian = scipy.stats.norm(1, 2)
    assert np.isclose(policy.log_prob(np.array([[1, 0.5]]))[0], np.log(0.75) + gaussian.logpdf(0.5))
    assert np.isclose(policy.entropy()[0], scipy.stats.entropy([1, 3]) + gaussian.entropy())
    drawn = jax.vmap(policy.sample)(jax.random.split(KEY, 20_000))[:, 0]
    assert np.allclose([*drawn.mean(0), drawn[:, 1].std()], [0.75, 1, 2], atol=0.04)
    other = Hybrid(0 * logits, *Gaussian(np.zeros((1, 1)), np.zeros((1, 1))))
    wanted = scipy.stats.entropy([1, 3], [1, 1]) + np.log(1 / 2) + (4 + 1) / 2 - 1 / 2
    assert np.isclose(kl_divergence(policy, other)[0], wanted)


def test_sac_numbers_the_combinations_as_it_lists_their_probabilities():
    spec = purerl.envs.make(Strict).spec
    logits = np.array([[[0.1, 0.5, 2], [1, -np.inf, -np.inf], [0, 3, -np.inf]]])
    joint = soft_choices.log_probabilities(spec, TanhHybrid(logits, None, None))[0]
    every = np.array(list(itertools.product(*map(range, spec.choices))))
    each = jax.nn.log_softmax(logits[0])[np.arange(3), every].sum(axis=-1)
    assert np.allclose(joint[soft_choices.combination(spec, every)], each)


def test_discrete_sac_bootstraps_from_the_expected_soft_value():
    spec = purerl.Spec.with_choices(3, obs_shape=(2,))
    agent = purerl.SAC(widths=[4], initial_temperature=0.5).without_task_defaults()
    state, obs = agent.init(KEY, spec), np.eye(2, dtype=np.float32)
    q = np.stack([agent.q(state.params, spec, obs, np.full(2, a)) for a in range(3)], axis=-1)
    p = jax.nn.softmax(agent.policy(state.params, spec, obs).logits[:, 0])
    target = 1 + 0.9 * (p * (q.min(axis=0) - 0.5 * np.log(p))).sum(axis=-1)
    batch = purerl.Batch(obs, np.array([2, 2]), np.ones(2), np.full(2, 0.9), obs)
    metrics = agent.loss(state.params, state, batch, None)[1]
    assert np.allclose(metrics["td_error"], np.abs(target - q[..., 2]).mean(axis=0), atol=1e-5)
    many = dataclasses.replace(spec, action_shape=(2,), action_low=(0, 0), action_high=(99, 99))
    with pytest.raises(InputError, match="10,000"):
        agent.check(many, 1)


@pytest.mark.long
@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 60_000), ("sac", 20_000)])
def test_both_parts_are_learnt(algorithm, steps):
    run = purerl.train(algorithm, env=Ferry(), steps=steps, progress=False)
    assert run.summary["success_rate"] > 0.9
