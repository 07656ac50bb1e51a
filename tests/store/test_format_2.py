"""What users stored in format 2 has to open in every release. Never write the archive again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import purerl


@pytest.fixture(autouse=True)
def _unpacked(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-2.zip"), tmp_path)


@pytest.mark.parametrize(
    ("path", "values"),
    [
        ("rainbow", [19.414112, 24.120113]),
        ("policy.npz", [19.414112, 24.120113]),
        ("hindsight", [0.22469875, 0.59310734]),
    ],
)
def test_it_gives_the_values_that_it_gave(path, values):
    run = purerl.load(path)
    obs = np.full((1, *run.state.spec.obs_shape), 0.5)
    np.testing.assert_allclose(run.values(obs)[0, :2], values, rtol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("path", "steps", "updates"), [("rainbow", 640, 72), ("hindsight", 384, 80)]
)
def test_a_run_resumes_with_its_replay_and_logs(path, steps, updates):
    history = purerl.resume(path, steps=steps, progress=False).history
    assert history["steps"].tolist() == list(range(128, steps + 1, 128))
    assert history["updates"][-1] == updates
