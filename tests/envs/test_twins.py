"""The twins in JAX of the classic-control tasks: their dynamics, and when they are taken."""

import gymnasium
import numpy as np
import pytest

import purerl
from purerl import envs
from purerl.envs.jax.twins import TWINS
from purerl.store.folder import RunFolder
from tests.helpers import KEY, tiny


def pumping(name, states, random):
    """Actions that often add energy, so that walls, speed limits and goals are met."""
    spec, speed = TWINS[name].spec, states[:, -1]
    push = np.where(random.random(len(speed)) < 0.8, np.sign(speed), random.uniform(-1, 1, 1))
    if not spec.discrete:
        return (push[:, None] * spec.action_high).astype(np.float32)
    return np.rint((push + 1) / 2 * (spec.choices[0] - 1)).astype(int)


@pytest.mark.parametrize("name", TWINS)
def test_a_twin_matches_gymnasium_step_for_step(name):
    twin, real = envs.make(name, 8), gymnasium.make(name).unwrapped
    random, terminations = np.random.default_rng(0), 0
    state, timestep = twin.reset(KEY)
    real.reset(seed=0)
    for _ in range(250):
        before, restarts = np.asarray(state.task, float), np.asarray(timestep.last)
        state, timestep = twin.step(state, action := pumping(name, before, random))
        obs, rewards, discounts = map(np.asarray, timestep[:3])
        for row in np.flatnonzero(~restarts):
            real.state, real.steps_beyond_terminated = before[row], None
            expected, reward, terminated, *_ = real.step(action[row])
            np.testing.assert_allclose(obs[row], expected, rtol=1e-4, atol=2e-5)
            assert (rewards[row], discounts[row]) == (pytest.approx(reward, 1e-5), not terminated)
            terminations += terminated
    assert terminations or name == "Pendulum-v1"
    assert twin.task.max_episode_steps == gymnasium.spec(name).max_episode_steps


@pytest.mark.parametrize("name", TWINS)
def test_a_twin_has_the_spaces_and_the_starts_of_its_simulator(name):
    twin, pool = envs.make(name, 2_000), envs.make(name, simulator="envpool")
    assert (twin.spec, twin.simulator) == (pool.spec, "a twin in JAX")
    assert not twin.spec.discrete or twin.action_names() == pool.action_names()
    env = gymnasium.make(name)
    real = np.array([env.reset(seed=seed)[0] for seed in range(2_000)])
    shares = [0, 0.25, 0.5, 0.75, 1]
    gaps = np.quantile(twin.reset(KEY)[1].obs, shares, 0) - np.quantile(real, shares, 0)
    assert (np.abs(gaps) <= 0.06 * np.ptp(real, axis=0)).all()


@pytest.mark.parametrize(
    "asked",
    [{"simulator": "envpool"}, {"render": True}, {"env_groups": 2}, {"info": ["elapsed_step"]}],
)
def test_what_a_twin_lacks_is_left_to_envpool(asked):
    assert envs.make("CartPole-v1", 2, **asked).simulator == "envpool"


@pytest.mark.parametrize(
    "wrappers", [[], [{"gymnasium.wrappers:RepeatAction": {"num_repeats": 2}}]]
)
def test_scores_are_taken_on_the_real_simulator(wrappers):
    wrappers = [*wrappers, {"gymnasium.wrappers:FrameStackObservation": {"stack_size": 2}}]
    twin, real = (
        envs.make("Pendulum-v1", 2, simulator=each, wrappers=wrappers, max_episode_steps=30)
        for each in ("auto", "envpool")
    )
    state = (agent := purerl.SAC(widths=[4])).init(KEY, twin.spec)
    ours, theirs = (purerl.evaluate(agent, state, env, KEY, 3) for env in (twin, real))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.long
def test_a_run_that_was_saved_on_envpool_goes_on_with_the_twin(monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.delitem(TWINS, "CartPole-v1")
        run = tiny("CartPole-v1")
    assert int(purerl.resume(run.path, steps=200, progress=False).state.steps) >= 200
    taken = [each["simulator"] for each in RunFolder(run.path).read_provenance()]
    assert taken == ["envpool", "a twin in JAX"]
