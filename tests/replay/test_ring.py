import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from purerl import InputError, Rollout, Spec, TimeStep
from purerl.loops.checks import size_in_bytes
from purerl.replay import Replay
from tests.helpers import KEY, SPEC, rollout_of

add = jax.jit(Replay.add)
sample = jax.jit(Replay.sample, static_argnames=("size", "n_step"))


def drawn(replay, gamma, n_step):
    """{row number: (reward, discount, next row number)} of all that sampling finds."""
    batch = jax.device_get(sample(replay, KEY, 500, gamma, n_step))
    rows = zip(batch.obs[:, 0], batch.reward, batch.discount, batch.next_obs[:, 0], strict=True)
    return {int(row): tuple(map(float, rest)) for row, *rest in rows}


def test_every_transition_of_an_episode_is_drawn_and_no_reset_step():
    replay = add(Replay.create(SPEC, 20, 1), rollout_of([1] * 5 + [0], terminal=[5]))
    assert sorted(drawn(replay, 0.9, 3)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("end", "target"), [("last", 10), ("terminal", 1.9)])
def test_n_step_at_an_end(end, target):
    replay = add(Replay.create(SPEC, 20, 1), rollout_of([1, 1, 0, 50, 50], **{end: [2]}))
    reward, discount, final = drawn(replay, 0.9, 3)[0]
    assert (reward + discount * 10, final) == (pytest.approx(target), 2)


def test_windows_cross_the_seam_but_never_join_newest_to_oldest():
    replay = Replay.create(SPEC, 8, 1)
    for t in range(11):
        rollout = rollout_of([t], start=t)
        rewards = np.float32([[t - 1], [t]])
        replay = add(replay, rollout._replace(timesteps=rollout.timesteps._replace(reward=rewards)))
    rows = drawn(replay, 0.5, 3)
    assert sorted(rows) == list(range(3, 11))
    assert rows[7] == (13.25, 0.125, 10)
    assert (rows[9], rows[10]) == ((14, 0.25, 11), (10, 0.5, 11))


def test_new_rows_get_the_largest_priority_so_far():
    replay = add(Replay.create(SPEC, 8, 1, alpha=0.5), rollout_of([1, 1]))
    batch = replay.get(jnp.array([0]), 0.9)
    replay = replay.set_priorities(batch, jnp.array([2.7])).set_priorities(batch, jnp.array([0.1]))
    replay = add(replay, rollout_of([1, 1], start=2))
    np.testing.assert_allclose(replay.priorities.raw[:5], [0.1, 1, 2.7, 2.7, 0])


def test_a_reset_step_cannot_be_given_a_priority():
    replay = add(Replay.create(SPEC, 8, 1, alpha=1), rollout_of([1, 0, 1], terminal=[1]))
    replay = replay.set_priorities(replay.get(replay.newest(3), 0.9), jnp.full(3, 5.0))
    assert replay.priorities.raw[:4].tolist() == [5, 0, 5, 0]


ENVS, LENGTH, CAPACITY, N = 2, 2, 14, 3
rounds = st.lists(
    st.lists(st.sampled_from(["on", "on", "limit", "end", "life"]), min_size=4, max_size=4),
    min_size=1,
    max_size=12,
)


@pytest.mark.parametrize("frames", [1, 3])
@given(rounds=rounds)
def test_sampling_matches_plain_lists(frames, rounds):
    spec = Spec.with_choices(1000, obs_shape=(frames, 1) if frames > 1 else (1,), frames=frames)
    # Every frame is a different number. The first stack is one from the middle of an episode.
    history = [[([100 * b - age for age in range(frames)][::-1], 0, 1, False)] for b in range(ENVS)]
    replay = Replay.create(spec, CAPACITY, ENVS)
    for kinds in rounds:
        for i, kind in enumerate(kinds):
            rows = history[i % ENVS]
            stack, _, _, last = rows[-1]
            new = stack[-1] + 1
            step = ([*stack[1:], new], new % 7, kind in ("on", "limit"), kind in ("limit", "end"))
            rows.append(([new] * frames, 0, 1, False) if last else step)
        obs, reward, discount, last = (
            np.float32([[rows[t][field] for rows in history] for t in range(-LENGTH - 1, 0)])
            for field in range(4)
        )
        steps = TimeStep(obs.reshape(-1, ENVS, *spec.obs_shape), reward, discount, last > 0, {})
        replay = add(replay, Rollout(steps, obs[:-1, :, -1].astype(np.int32)))

    expected = set()
    for rows in history:
        for start in range(max(0, len(rows) - 1 - CAPACITY // ENVS), len(rows) - 1):
            total, scale = 0.0, 1.0
            for stack, reward, discount, last in rows[start + 1 : start + 1 + N]:
                total, scale, final = total + scale * reward, scale * 0.5 * discount, stack
                if last:
                    break
            if not rows[start][3]:
                expected.add((*rows[start][0], rows[start][0][-1], total, scale, *final))
    batch = sample(replay, KEY, 500, 0.5, N)
    table = np.column_stack([np.reshape(column, (500, -1)) for column in batch[:5]])
    assert set(map(tuple, table.tolist())) == expected


def test_a_million_atari_steps_take_7_1_gb():
    spec = Spec.with_choices(4, obs_shape=(4, 84, 84), obs_dtype="uint8", frames=4)
    replay = jax.eval_shape(lambda: Replay.create(spec, 1_000_000, 128))
    assert round(size_in_bytes(replay) / 1e9, 1) == 7.1


def test_a_rollout_longer_than_the_replay_is_refused():
    with pytest.raises(InputError, match="9 steps does not fit in a replay of 8"):
        Replay.create(SPEC, 8, 1).add(rollout_of([0] * 9))


@pytest.mark.parametrize("frames", [1, 3])
def test_a_rollout_that_starts_elsewhere_is_not_joined_to_the_last(frames):
    spec = Spec.with_choices(2, obs_shape=(frames,), frames=frames)
    replay = Replay.create(spec, 20, 1)
    for start in (0, 50):
        rollout = rollout_of([1, 1], start=start)
        stacks = rollout.timesteps.obs + np.arange(frames, dtype=np.float32)
        replay = add(replay, rollout._replace(timesteps=rollout.timesteps._replace(obs=stacks)))
    expected = {0: (1.5, 0.25, 2), 1: (1, 0.5, 2), 50: (1.5, 0.25, 52), 51: (1, 0.5, 52)}
    assert drawn(replay, 0.5, 3) == expected
