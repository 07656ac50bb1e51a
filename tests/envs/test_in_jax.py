import gymnasium
import jax
import numpy as np

from purerl import envs
from tests.helpers import KEY, play


def test_cartpole_matches_gymnasium_step_for_step():
    ours, real = envs.make("purerl/CartPole-v1"), gymnasium.make("CartPole-v1").unwrapped
    random, endings = np.random.default_rng(0), set()
    state, timestep = ours.reset(KEY)
    for _ in range(2000):
        obs, was_last = np.asarray(timestep.obs[0], float), timestep.last[0]
        # Balancing with a lean runs off the track, and chance lets the pole fall.
        action = int(obs[2] + 0.3 * obs[3] > 0.05 if endings else random.integers(2))
        state, timestep = ours.step(state, np.array([action]))
        if not was_last:
            real.reset()
            real.state = obs
            expected, reward, terminated, *_ = real.step(action)
            np.testing.assert_allclose(timestep.obs[0], expected, atol=1e-6)
            assert (timestep.reward[0], timestep.discount[0]) == (reward, not terminated)
            endings |= {"track" if abs(expected[0]) > 2.4 else "pole"} if terminated else set()
    assert endings == {"track", "pole"}
    assert ours.task.max_episode_steps == gymnasium.spec("CartPole-v1").max_episode_steps


def test_catch_stacks_shift_and_restart():
    steps = play(envs.make("purerl/Catch-v0", 4), 30)
    within = ~steps.last[:-1]
    np.testing.assert_array_equal(steps.obs[1:, :, 0][within], steps.obs[:-1, :, 1][within])
    np.testing.assert_array_equal(steps.obs[1:, :, 0][~within], steps.obs[1:, :, 1][~within])
    assert set(steps.reward[steps.last]) == {-1, 1}


def test_in_jax_environments_can_be_vmapped():
    env = envs.make("purerl/CartPole-v1", 2)
    states, _ = jax.vmap(env.reset)(jax.random.split(KEY, 3))
    _, steps = jax.vmap(env.step)(states, np.zeros((3, 2), int))
    assert len(np.unique(steps.obs[..., 0])) == 6
