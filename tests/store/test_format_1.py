"""What users stored in format 1 has to open in every release. Never write the archive again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import purerl
from purerl import envs
from tests.helpers import play


@pytest.fixture(autouse=True)
def _unpacked(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)


@pytest.mark.parametrize(
    ("path", "values"),
    [("dqn", [[-0.00442102, 0.08843179]]), ("ppo", [152.54721]), ("policy.npz", [152.54721])],
)
def test_it_gives_the_values_that_it_gave(path, values):
    run = purerl.load(path)
    obs = np.full((1, *run.state.spec.obs_shape), 0.5)
    np.testing.assert_allclose(run.values(obs), values, rtol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(("path", "steps", "updates"), [("dqn", 640, 144), ("ppo", 384, 48)])
def test_a_run_resumes_with_its_replay_and_logs(path, steps, updates):
    history = purerl.resume(
        path, steps=steps, agent={"learning_rate": 1e-3}, progress=False
    ).history
    assert history["steps"].tolist() == list(range(128, steps + 1, 128))
    assert history["updates"][-1] == updates


def test_a_snapshot_is_played_on():
    snapshot, env = purerl.load_snapshot("snapshot.npz"), envs.make("Breakout-v5", simulator="ale")
    env.start_from(snapshot)
    obs = play(env, 1).obs[:, 0]
    bricks = obs[:, -1, 23:37].astype(int)
    assert snapshot.score == 1
    np.testing.assert_array_equal(obs[0], snapshot.obs)
    assert (np.abs(bricks[1] - bricks[0]) > 30).sum() < 8  # the same wall, but for the ball
