"""Runs with `normalize_obs`, one from each family. Never write their archives again.

Format 2 has the moments in three different places, and format 3 in one.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import purerl
from purerl.agents.state import obs_moments

VALUES = {"a3c": -1.2445595, "sac": -0.07015735, "dqn": 0.61626333}
pytestmark = [
    pytest.mark.parametrize("archive", ["format-2-normalizers.zip", "format-3.zip"]),
    pytest.mark.parametrize("name", VALUES),
]


@pytest.fixture(autouse=True)
def _unpacked(tmp_path, archive):
    shutil.unpack_archive(Path(__file__).with_name(archive), tmp_path)


def value(run):
    return run.values(np.full((1, *run.state.spec.obs_shape), 0.05)).ravel()[0]


def test_a_folder_and_a_policy_give_the_value_that_they_gave(name):
    for path in (name, f"{name}.npz"):
        assert value(purerl.load(path)) == pytest.approx(VALUES[name], rel=1e-4)


@pytest.mark.long
def test_a_run_resumes_with_its_moments_and_a_new_one_starts_from_them(name):
    started = purerl.Run(f"{name}/config.yaml", init_from=f"{name}.npz")
    assert value(started) == pytest.approx(VALUES[name], rel=1e-4)
    before = obs_moments(started.state).rows
    after = obs_moments(purerl.resume(name, steps=384, progress=False).state).rows
    assert 200 < before < after <= 384
