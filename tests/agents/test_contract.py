"""What every agent has to do. A new one gets a line in `AGENTS`."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purerl
from purerl import (
    A2C,
    A3C,
    DQN,
    IQN,
    PPO,
    PQN,
    QRDQN,
    SAC,
    TD3,
    TQC,
    CrossQ,
    Rainbow,
    RecurrentPPO,
    SimbaV2,
    Trainer,
    envs,
)
from purerl.agents.base import algorithms
from purerl.agents.state import weights
from purerl.envs.jax.tasks import TASKS
from purerl.schedules import Linear, Piecewise
from tests.helpers import KEY, logs

STEPS, ENVS = 96_000, 32
REPLAY = {
    "rollout_length": 4,
    "warmup": 128,
    "capacity": 5_000,
    "updates_per_step": 1 / 64,
    "target_period": 512,
}
# A delayed temperature would not fall in time, and values include entropy.
COOL = {"initial_temperature": 0.05}
# Each with whether its actions are continuous.
AGENTS = [
    (DQN(**REPLAY, n_step=3, double_q=True, dueling=True, td_loss="squared"), False),
    (Rainbow(**REPLAY, atoms=15, min_return=-1, max_return=6), False),
    (SAC(**REPLAY | {"target_period": 1}, batch_size=64, n_step=2, prioritized=True), True),
    (IQN(**REPLAY, n_step=3, dueling=True, normalize_obs=True, noise_span=8), False),
    (
        TD3(**REPLAY | {"target_period": 1}, batch_size=64, exploration_noise=0.5, warmup_span=8),
        True,
    ),
    (TQC(**REPLAY | {"target_period": 1}, batch_size=64, quantiles=5, dropped_quantiles=1), True),
    (
        CrossQ(**REPLAY | {"target_period": 1}, critic_widths=[16], batch_size=64, **COOL),
        True,
    ),
    (SimbaV2(**REPLAY | {"target_period": 1}, critic_widths=[16], batch_size=64, atoms=41), True),
    (QRDQN(**REPLAY, n_step=Linear(4, 2, over=999), quantiles=4, double_q=True), False),
    (PQN(rollout_length=4), False),
    (PPO(rollout_length=4, normalize_obs=True, normalize_rewards=True), True),
    (RecurrentPPO(rollout_length=4, memory_size=8, shared_torso=True), False),
    (A2C(n_step=4), False),
    (A3C(n_step=4, workers=4, std="state"), True),
]


class AllProbes(envs.Task):
    """Each episode is one of the probes, named in the observation, so one run tries them all."""

    def __init__(self, continuous):
        self.probes = [task(continuous) for name, task in TASKS.items() if "Probe" in name]
        self.spec = dataclasses.replace(self.probes[0].spec, obs_shape=(10,))
        self.max_episode_steps = self.probes[0].max_episode_steps

    def start(self, key):
        choice, key = jax.random.split(key)
        which = jax.random.choice(
            choice, jnp.array([0, 1, 2, 3, 3, 3, 3, 4])
        )  # 3 has a best action
        return which, jnp.stack([probe.start(key) for probe in self.probes])[which]

    def observe(self, state):
        return jax.nn.one_hot(2 * state[0] + (state[1] > 0), 10)

    def advance(self, state, action, key):
        outcomes = [probe.advance(state[1], action, key) for probe in self.probes]
        inner, reward, ended = (jnp.stack(field)[state[0]] for field in zip(*outcomes, strict=True))
        return (state[0], inner), reward, ended


def test_every_agent_is_held_to_it():
    own = {kind for kind in algorithms().values() if kind.__module__.startswith("purerl.")}
    assert {type(agent) for agent, _ in AGENTS} == {kind for kind in own if not kind.offline}


@pytest.fixture(params=AGENTS, ids=lambda case: type(case[0]).__name__)
def case(request):
    agent, continuous = request.param
    # No learning at first, so that the doctor sees the returns from which it starts.
    rate = Piecewise([(STEPS / 8, 0), (STEPS / 7, 1e-2), (STEPS, 0)])
    agent = agent.without_task_defaults()
    return agent.replace(gamma=0.8, widths=[16], learning_rate=rate), AllProbes(continuous)


@pytest.mark.long
def test_a_run_learns_the_probes_repeats_resumes_exports_and_is_found_healthy(case):
    agent, task = case
    keys = {"env": task, "num_envs": ENVS, "steps": STEPS, "log_every": STEPS // 30}
    keys |= {"eval": {"every": 0, "final_episodes": 10}, "progress": False}
    whole = purerl.train(agent, **keys)
    # Each probe's first observations: value, observation, discount, action, time limit.
    obs, truth = np.eye(10)[[1, 2, 3, 4, 6, 7, 9]], [1, -1, 1, 0.8, 1, 1, 5]
    values = whole.values(obs)
    np.testing.assert_allclose(values.reshape(len(obs), -1).max(axis=-1), truth, atol=0.07)
    actions = whole.act_with_memory(obs)[0]
    assert (actions[4:6].reshape(2) > 0).tolist() == [False, True]
    assert not purerl.check.run(whole.path, raises=False).findings

    half = purerl.train(agent, **keys, callbacks=lambda row: row["steps"] > STEPS / 2)
    assert half.state.steps < STEPS
    resumed = purerl.resume(half.path, env=task, progress=False)
    chex.assert_trees_all_equal(resumed.state, whole.state)
    for row, wanted in zip(logs(resumed), logs(whole), strict=True):
        assert row == pytest.approx(wanted, rel=1e-3, abs=1e-5)

    exported = purerl.load(whole.export("policy.npz"), env=task)
    np.testing.assert_array_equal(exported.values(obs), values)
    np.testing.assert_array_equal(exported.act_with_memory(obs)[0], actions)


@pytest.mark.long
def test_training_works_under_jit_and_vmap(case):
    agent, task = case
    env = envs.make(task, ENVS)

    def change(key, rate):
        trainer = Trainer(agent.replace(learning_rate=rate), env)
        start = trainer.init(key)
        params = weights(start.train), weights(trainer.step(start, 4)[0].train)
        return jnp.hstack(
            [(a - b).ravel() for a, b in zip(*map(jax.tree.leaves, params), strict=True)]
        )

    keys = jnp.stack([KEY, KEY, jax.random.key(1), KEY])
    one, same, other, still = jax.jit(jax.vmap(change))(keys, jnp.array([0.01, 0.01, 0.01, 0]))
    np.testing.assert_allclose(one, same, atol=1e-6)
    assert np.abs(one - other).max() > 1e-4
    np.testing.assert_allclose(still, 0, atol=1e-6)
