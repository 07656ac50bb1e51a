import numpy as np
import pytest

from purerl import InputError, envs
from tests.helpers import KEY, play


def breakout(**arguments):
    return envs.make("Breakout-v5", options={"noop_max": 1}, **arguments)


def test_ale_py_gives_the_game_that_envpool_gives():
    ours, theirs = play(breakout(simulator="ale"), 400), play(breakout(), 400)
    assert theirs.last.any()
    assert theirs.reward.any()
    for name in ("reward", "discount", "last"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))
    # The two pool different screens when a game ends within an action's repeats.
    assert np.abs(ours.obs.astype(int) - theirs.obs)[~theirs.last].max() <= 1


def test_a_game_goes_on_from_its_snapshot_as_it_would_have():
    env, actions = breakout(simulator="ale"), np.random.default_rng(0).integers(4, size=(90, 1))
    state, _ = env.reset(KEY)
    for action in actions[:40]:
        env.step(state, action)
    snapshot = state.simulator.games[0].snapshot()
    unbroken = [env.step(state, action)[1].obs for action in actions[40:]]
    other, rest = breakout(simulator="ale"), iter(actions[40:])
    other.start_from(snapshot)
    np.testing.assert_array_equal(play(other, 50, lambda _: next(rest)).obs[1:], unbroken)
    with pytest.raises(InputError, match="of the game breakout, not of pong"):
        envs.make("Pong-v5", simulator="ale").start_from(snapshot)
