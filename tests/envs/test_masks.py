import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import purerl
from purerl import Batch, InputError, RunError, Spec, Trainer, envs, masks
from purerl.distributions import epsilon_greedy
from tests.helpers import KEY, tiny
from tests.tasks import Jobs, JobsInJax

JOBS = "tests.tasks:OwnJobs-v0"
SPEC = masks.with_mask(Spec.with_choices(3, obs_shape=(1,)))
OFF_POLICY = {"widths": [4], "warmup": 8, "batch_size": 8, "capacity": 64, "eval_epsilon": 0.5}
AGENTS = {
    "dqn": purerl.DQN(double_q=True, n_step=2, prioritized=True, **OFF_POLICY),
    "rainbow": purerl.Rainbow(atoms=5, **OFF_POLICY),
    "qrdqn": purerl.QRDQN(quantiles=2, action_gap=0.9, double_q=True, **OFF_POLICY),
    "iqn": purerl.IQN(munchausen=True, noise_span=4, normalize_obs=True, **OFF_POLICY),
    "pqn": purerl.PQN(widths=[4], rollout_length=8),
    "ppo": purerl.PPO(widths=[4], rollout_length=8, normalize_obs=True, eval_policy="sampled"),
    "recurrentppo": purerl.RecurrentPPO(widths=[4], rollout_length=8, memory_size=4),
    "a3c": purerl.A3C(widths=[4], workers=2, entropy_weight=0.1),
}


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.long
def test_no_agent_takes_a_masked_action_in_either_loop(name):
    for task, loop in ((Jobs, "pipelined"), (JobsInJax(), "fused")):
        trainer = Trainer(agent := AGENTS[name], envs.make(task, 2, action_mask=True), loop=loop)
        state, metrics = trainer.step(trainer.init(KEY), 200 // trainer.steps_per_round)
        trainer.check(state)
        assert metrics["updates"] > 0
        assert np.isfinite(list(metrics.values())).all()
        scores = purerl.evaluate(agent, state.train, envs.make(task, 2, action_mask=True), KEY, 9)
        assert (scores.lengths == 4).all()


@pytest.mark.parametrize(("source", "processes"), [("info", 0), ("obs", 0), ("method", 1)])
def test_each_source_gives_the_mask(source, processes):
    with envs.make(
        Jobs, 2, action_mask=True, options={"source": source}, processes=processes
    ) as env:
        state, _ = env.reset(KEY)
        _, timestep = env.step(state, np.array([0, 3]))
    obs, legal = masks.split(env.spec, timestep.obs)
    assert legal.tolist() == [[False, True, True, True], [True, True, True, False]]
    assert obs.shape[1:] == ((8,) if source == "obs" else (2, 2))


def test_a_random_choice_is_uniform_among_the_legal_ones():
    legal = jnp.tile(jnp.array([False, True, False, True]), (4000, 1))
    q = jnp.tile(jnp.array([9.0, 1, 9, 2]), (4000, 1))
    shares = np.bincount(epsilon_greedy(KEY, q, 0.5, legal), minlength=4) / 4000
    np.testing.assert_allclose(shares, [0, 0.25, 0, 0.75], atol=0.03)
    assert shares[0] == shares[2] == 0


def with_biases(agent, name, values):
    """A state whose outputs are these, whatever the observation."""
    state = agent.init(KEY, SPEC)

    def leaf(path, x):
        wanted = jax.tree_util.keystr(path).endswith(f"['{name}']['bias']")
        return jnp.ravel(jnp.array(values, float)) if wanted else jnp.zeros_like(x)

    return state.with_params(jax.tree.map_with_path(leaf, state.params))


OBS = masks.join(SPEC, jnp.zeros((1, 1)), jnp.array([[True, False, True]]))


@pytest.mark.parametrize("double_q", [False, True])
def test_a_masked_action_stays_out_of_a_targets_maximum(double_q):
    batch = Batch(OBS, jnp.array([0]), jnp.zeros(1), jnp.ones(1), OBS)
    agent = purerl.DQN(widths=[], double_q=double_q)
    state = with_biases(agent, "actions", [1, 100, 3])
    assert agent.update(state, batch)[1]["td_error"].tolist() == [3 - 1]
    # The legal actions' distributions are equal, so the error is 0 unless the third is chosen.
    agent = purerl.Rainbow(widths=[], atoms=2, noisy=False, dueling=False, double_q=double_q)
    state = with_biases(agent, "actions", [[1, 0], [0, 9], [1, 0]])
    assert abs(agent.update(state, batch)[1]["td_error"][0]) < 1e-6


def test_pqn_bootstraps_from_legal_actions_alone():
    agent = purerl.PQN(widths=[], gamma=1, lam=0)
    state, obs = with_biases(agent, "actions", [1, 100, 3]), jnp.tile(OBS, (3, 1, 1))
    extras = {"value": jnp.tile(agent.act(state, OBS, KEY)[2]["value"], (2, 1))}
    steps = purerl.TimeStep(obs, jnp.zeros((3, 1)), jnp.ones((3, 1)), jnp.zeros((3, 1), bool), {})
    batch = agent.batch(state, purerl.Rollout(steps, jnp.zeros((2, 1), int), extras))
    assert batch.target.tolist() == [3, 3]


def test_a_masked_action_has_no_share_in_the_entropy():
    agent = purerl.PPO(widths=[])
    policy, _ = agent.policy(with_biases(agent, "logits", [0, 5, 0]), OBS)
    np.testing.assert_allclose(policy.entropy(), np.log(2), rtol=1e-6)


class Pairs(gymnasium.Env):
    observation_space = spaces.Box(0, 255, (6, 6), np.uint8)
    action_space = spaces.MultiDiscrete([2, 3], start=[5, 0])

    def reset(self, *, seed=None, options=None):
        return np.full((6, 6), 200, np.uint8), {"action_mask": ([0, 1], [1, 0, 1])}

    def step(self, action):
        assert action.tolist() in ([6, 0], [6, 2])
        return self.reset()[0], 0.0, True, False, {}


@pytest.mark.long
def test_several_choices_have_a_mask_each_and_pixels_stay_bytes():
    run = tiny(Pairs, action_mask=True)
    assert (run.state.spec.obs_dtype, run.state.spec.has_images) == ("uint8", True)
    assert run.act(np.zeros((1, 6, 6)), mask=[[1, 0, 0, 1, 0]]).tolist() == [[5, 1]]


@pytest.mark.long
def test_a_run_keeps_its_mask_through_resume_export_and_play():
    run = tiny(JOBS, algorithm="dqn", action_mask=True, agent=OFF_POLICY, out="run")
    assert purerl.resume("run", steps=80, progress=False).summary["steps"] >= 80
    policy, obs = purerl.load(run.export("p.npz")), np.ones((4, 2, 2))
    assert policy.evaluate(5)["episodes"] == 5
    assert policy.play(render=False).obs[0].shape == (2, 2)
    for mode in ("greedy", "eval"):
        assert policy.act(obs, mode, np.eye(4)).tolist() == [0, 1, 2, 3]
    assert np.isfinite(policy.values(obs)).all()
    for mask, message in [
        (None, "needs mask="),
        (np.ones(4), r"pass mask\[None\]"),
        (np.ones((4, 3)), r"shape \(4,\)"),
        (np.tril(np.ones((4, 4)), -1), "Row 0 .* allows no action"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.act(obs, mask=mask)


def test_a_policy_that_trained_without_a_mask_heeds_one():
    run = tiny("purerl/CartPole-v1", purerl.Run)
    assert run.act(np.zeros((2, 4)), mask=np.eye(2)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (functools.partial(Jobs, size=5), r"shape \(4,\) .* not \(5,\)"),
        (functools.partial(Jobs, "obs", size=3), r"shape \(4,\) .* not \(3,\)"),
        (functools.partial(Jobs, "nowhere"), r"no info\['action_mask'\] at reset, method"),
        ("purerl/CartPole-v1", r"no method action_masks\(state\)"),
        ("CartPole-v1", "has no info"),
        ("Pendulum-v1", "is for discrete actions"),
        ("Pong-v5", "has none"),
    ],
)
def test_a_mask_that_lacks_or_does_not_fit_is_named_before_training(env, message):
    with pytest.raises(InputError, match=message):
        envs.make(env, action_mask=True)


@pytest.mark.parametrize("task", [functools.partial(Jobs, dead_end=True), JobsInJax(True)])
def test_a_state_with_no_legal_action_is_an_error(task):
    trainer = Trainer(purerl.A2C(widths=[]), envs.make(task, 2, action_mask=True))
    with pytest.raises(RunError, match="allows no action"):
        trainer.check(trainer.step(trainer.init(KEY))[0])


def test_an_act_of_ones_own_that_ignores_the_mask_is_named():
    class Stubborn(purerl.A2C):
        def act(self, *arguments):
            action, *rest = super().act(*arguments)
            return 0 * action, *rest

    class Lenient(JobsInJax):
        def advance(self, left, action, key):
            return left.at[action].set(0), 0.0, False

    trainer = Trainer(Stubborn(widths=[]), envs.make(Lenient(), 2, action_mask=True))
    with pytest.raises(RunError, match="took a masked action at step 4"):
        trainer.check(trainer.step(trainer.init(KEY))[0])


@pytest.mark.parametrize("name", ["Taxi-v4", "Snake-v1"])
def test_the_masks_of_gymnasiums_and_envpools_own_tasks(name):
    env = envs.make(name, 2, action_mask=True)
    _, legal = masks.split(env.spec, env.reset(KEY)[1].obs)
    assert legal.any(axis=-1).all()
    assert legal.shape == (2, *env.spec.choices)


@pytest.mark.parametrize("source", ["info", "obs", "method", "nowhere"])
def test_the_doctor_lets_an_environment_refuse_what_its_mask_rules_out(source):
    found = purerl.check.env(functools.partial(Jobs, source), raises=False).findings
    assert [finding.id for finding in found] == ["broken-environment"] * (source == "nowhere")
