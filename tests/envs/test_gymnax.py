import gymnax
import jax
import numpy as np
import pytest

import purerl
from purerl import InputError, envs
from tests.helpers import KEY, play


def test_a_time_limit_is_no_termination_and_the_final_observation_is_kept():
    env = envs.make("gymnax/CartPole-v1", options={"max_steps_in_episode": 3})
    steps = play(env, 4, lambda _: np.ones(1, int))
    assert steps.last[:, 0].tolist() == [False, False, False, True, False]
    assert (steps.discount == 1).all()
    np.testing.assert_allclose(np.diff(steps.obs[:4, 0, 1]), 0.195, atol=0.003)  # the cart's speed
    assert abs(steps.obs[4, 0, 1]) < 0.05


def test_a_fall_is_a_termination_even_on_the_last_step():
    def fall(**options):
        steps = play(
            envs.make("gymnax/CartPole-v1", options=options), 12, lambda _: np.ones(1, int)
        )
        end = steps.last[:, 0].argmax()
        return end, steps.discount[end, 0], steps.reward[1 : end + 1].sum()

    end, discount, score = fall()
    assert (discount, score) == (0, end)
    assert fall(max_steps_in_episode=int(end)) == (end, 0, end)


@pytest.mark.long
def test_minatars_time_limit_is_not_kept_in_its_state():
    env = envs.make(
        "gymnax/Freeway-MinAtar", max_episode_steps=4, options={"max_steps_in_episode": 2}
    )
    steps = play(env, 4)
    assert (steps.last[:, 0].argmax(), steps.discount.min()) == (4, 1)


# The first downloads its data, and gymnax 0.0.9 cannot step the second.
SKIPPED = {"MNISTBandit-bsuite", "SimpleBandit-bsuite"}


@pytest.mark.parametrize("name", sorted(set(gymnax.registered_envs) - SKIPPED))
def test_every_environment_keeps_its_types_through_a_step(name):
    env = envs.make(f"gymnax/{name}", 2)
    first = jax.eval_shape(env.reset, KEY)
    action = np.zeros((2, *env.spec.action_shape), env.spec.action_dtype)
    later = jax.eval_shape(env.step, first[0], action)
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(first)] == [
        (x.shape, x.dtype) for x in jax.tree.leaves(later)
    ]


@pytest.mark.long
def test_minatar_trains_with_a_convolution():
    keys = {
        "steps": 2_048,
        "num_envs": 16,
        "eval": {"every": 0, "final_episodes": 2},
        "progress": False,
    }
    run = purerl.train("pqn", env="gymnax/Breakout-MinAtar", **keys)
    assert run.state.params["params"]["torso"]["Conv_0"]["kernel"].shape == (3, 3, 4, 16)
    assert run.summary["updates"] > 0


def test_the_doctor_takes_its_ids():
    assert not purerl.check.env("gymnax/CartPole-v1", raises=False).findings


def test_wrong_names_get_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'gymnax/Breakout-MinAtar'"):
        envs.make("gymnax/Breakout-minatar")
    with pytest.raises(InputError, match="Did you mean 'gravity'"):
        envs.make("gymnax/CartPole-v1", options={"gravty": 1})
