import sys

import jax
import numpy as np
import pytest

import purerl
from purerl import InputError, envs, masks
from purerl.envs.jax.tasks import CartPole
from purerl.envs.spaces import unpack
from tests.helpers import KEY, play, tiny


def constant(value, dtype=np.float32):
    return lambda timestep: np.array([value] * len(timestep.last), dtype)


def test_a_costly_start_gives_the_same_steps():
    class Costly(CartPole):
        costly_start = True

    steps = [play(envs.make(task, 20), 40) for task in (CartPole(), Costly())]
    assert steps[0].last.sum() > 20
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *steps)


@pytest.mark.long
def test_a_state_with_empty_arrays_is_saved():
    """MJX has one for each kind of thing that a model lacks."""

    class Hollow(envs.Task):
        spec, max_episode_steps = purerl.Spec.with_choices(2, obs_shape=(1,)), 3

        def start(self, key):
            return jax.numpy.zeros((0, 3))

        def observe(self, state):
            return state.sum()[None]

        def advance(self, state, action, key):
            return state, 1.0, False

    (run := tiny(Hollow(), agent={"widths": [], "learning_rate": 1e-3})).close()
    assert run.fit(20).summary["return_mean"] == 3


@pytest.mark.long
def test_brax_keeps_the_final_observation_and_tells_a_fall_from_the_limit():
    steps = play(envs.make("brax/inverted_pendulum"), 8, constant([1]))
    end = int(steps.last[:, 0].argmax())
    assert abs(steps.obs[end, 0, 1]) > 0.2 > 0.02 > abs(steps.obs[end + 1, 0, 1])  # the angle
    assert steps.discount[end, 0] == 0
    assert (steps.obs[0] != steps.obs[end + 1]).all()  # Brax's own wrapper repeats the first state
    cut = play(envs.make("brax/inverted_pendulum", max_episode_steps=end - 1), end, constant([1]))
    assert (cut.last[:, 0].argmax(), cut.discount.min()) == (end - 1, 1)
    np.testing.assert_allclose(cut.obs[end - 1], steps.obs[end - 1], atol=1e-5)


@pytest.mark.long
def test_playgrounds_limit_is_no_termination():
    keys = {"options": {"episode_length": 5}, "info": {"reward/centered": "sum"}}
    steps = play(envs.make("playground/CartpoleBalance", **keys), 6, constant([1]))
    assert (steps.last[:, 0].argmax(), steps.discount.min()) == (5, 1)
    speed = steps.obs[:, 0, 3]
    assert (np.diff(speed[:6]) > 0.05).all()
    assert abs(speed[6]) < 0.05
    assert (steps.obs[0] != steps.obs[6]).any()
    assert (steps.info["reward/centered"][1:6] > 0.5).all()


@pytest.mark.long
def test_jumanjis_limit_is_no_termination_but_a_crash_on_the_last_step_is():
    def to_the_wall(**options):
        env = envs.make("jumanji/Snake-v1", options=options, action_mask=True)
        state, timestep = env.reset(KEY)
        count = 0
        while not timestep.last[0]:
            (state, timestep), count = env.step(state, np.array([1])), count + 1
        obs = unpack(env.spec.seen, masks.split(env.spec, timestep.obs)[0])
        return count, float(timestep.discount[0]), float(obs["step_count"][0])

    crash, discount, _ = to_the_wall()
    assert crash > 1 > discount
    assert to_the_wall(time_limit=crash) == (crash, 0, 1)
    assert to_the_wall(time_limit=crash - 1) == (crash - 1, 1, 1)


@pytest.mark.long
def test_a_mask_over_combinations_makes_them_one_choice():
    env = envs.make("jumanji/Tetris-v0", action_mask=True)
    assert env.spec.choices == (4 * 10,)
    steps = play(env, 2, lambda t: 39 - masks.split(env.spec, t.obs)[1][:, ::-1].argmax(axis=-1))
    assert not steps.last.any()  # an illegal move ends the game


@pytest.mark.long
def test_craftaxs_limit_is_no_termination_but_death_is():
    env = envs.make("craftax/Craftax-Classic-Symbolic-v1", options={"max_timesteps": 2})
    state, _ = env.reset(KEY)
    obs, world = state.task
    dying = state._replace(task=(obs, world.replace(player_health=0 * world.player_health)))
    assert env.step(dying, np.array([0]))[1].discount.tolist() == [0]
    for wanted in ((1, False), (2, True), (0, False)):
        state, timestep = env.step(state, np.array([0]))
        assert (state.task[1].timestep[0], timestep.last[0], timestep.discount[0]) == (*wanted, 1)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("brax/ant", "brax.envs"),
        ("playground/CheetahRun", "mujoco_playground"),
        ("jumanji/Maze-v0", "jumanji"),
        ("craftax/Craftax-Symbolic-v1", "craftax.craftax_env"),
    ],
)
@pytest.mark.long
def test_a_misspelt_id_or_option_and_a_missing_extra_are_named(name, module, monkeypatch):
    with pytest.raises(InputError, match=f"Did you mean '{name}'"):
        envs.make(name + "x")
    with pytest.raises(InputError, match="colour"):
        envs.make(name, options={"colour": 1})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install '\.\[{name.partition('/')[0]}\]'"):
        envs.make(name)


@pytest.mark.parametrize(
    ("name", "limit", "success"),
    [
        ("CartpoleBalance-v1", 1000, False),
        ("MetaWorld/Reach-v3", 500, False),
        ("FetchReach-v4", 50, True),
        ("MiniGrid-Empty-5x5-v0", 100, False),
    ],
)
def test_the_time_limits_of_envpools_suites_are_no_terminations(name, limit, success):
    env = envs.make(name)
    idle = np.zeros((1, *env.spec.action_shape), env.spec.action_dtype)
    steps = play(env, limit + 1, lambda _: idle)
    assert (steps.last[:, 0].argmax(), steps.discount.min()) == (limit, 1)
    assert ("is_success" in steps.info) == success


@pytest.mark.parametrize("name", ["Game2048-v1", "CliffWalking-v0"])
def test_a_time_limit_that_envpool_ignores_holds(name):
    steps = play(envs.make(name, 2, max_episode_steps=2, simulator="envpool"), 8)
    assert steps.last.T.tolist() == [[False, False, True] * 3] * 2
    assert (steps.discount.min(), np.abs(steps.reward[::3]).max()) == (1, 0)


def test_the_time_limit_of_envpools_jumanji_bootstraps_and_cannot_be_raised():
    steps = play(envs.make("RubiksCube-partly-scrambled-v0"), 20)
    assert (steps.last[:, 0].argmax(), steps.discount.min()) == (20, 1)
    with pytest.raises(InputError, match="lowered but not raised"):
        envs.make("Maze-v0", max_episode_steps=101)
