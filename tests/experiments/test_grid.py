import contextlib
import subprocess
import sys

import pytest

from purerl import InputError
from purerl.envs.ids import envpool_tasks
from purerl.experiments import grid, jobs


def test_values_are_lists_ranges_and_yaml():
    arguments = ["seed=0..2,7,1", "agent.widths=[8,8],[4]", "rate=1e-3", "env=my:Id-v0,B-v1"]
    assert grid.parse(arguments) == {
        "seed": [0, 1, 2, 7],
        "agent.widths": [[8, 8], [4]],
        "rate": [0.001],
        "env": ["my:Id-v0", "B-v1"],
    }


def test_each_run_has_a_folder_name_of_its_own():
    assert list(grid.points({"seed": [0, 1], "steps": [5], "agent.n_step": [1, 3]})) == [
        f"agent.n_step={n},seed={seed}" for n in (1, 3) for seed in (0, 1)
    ]
    names = grid.points({"env": ["a/b", "a-b", "A-B", "../..", "é" * 300, "é" * 301]})
    assert len({name.casefold() for name in names}) == 6
    assert all("/" not in name and len(name.encode()) < 200 for name in names)


def test_the_suites_are_games_that_envpool_has():
    games = [grid.parse([f"env={name}"])["env"] for name in ("Atari-5", "nature-49", "atari-57")]
    assert [len(suite) for suite in games] == [5, 49, 57]
    assert all(envpool_tasks()[game] == "atari" and grid.atari_reference(game) for game in games[2])
    for name in ("ALE/Pong-v5", "PongNoFrameskip-v4"):
        assert grid.atari_reference(name) == ("Pong", -20.7, 14.6, 0)
    assert grid.atari_reference("CartPole-v0") is None


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("seed=9..0", "backwards"),
        ("x=0.1..0.5", "whole numbers"),
        ("x= ", "no values"),
        ("seed=1", "twice"),
    ],
)
def test_a_bad_range_is_refused(argument, message):
    with pytest.raises(InputError, match=message):
        grid.parse([argument, "seed=2"] if message == "twice" else [argument])


def test_too_large_a_grid_is_refused_with_its_size_before_jax_is_imported():
    script = "import sys, purerl.cli\ntry: purerl.cli.main()\nfinally: print('jax' in sys.modules)"
    arguments = ["sweep", "ppo", f"seed=1..{10**20}", "env=atari-57"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
    assert (result.returncode, result.stdout.strip()) == (2, b"False")
    assert f"{57 * 10**20:,} runs" in result.stderr.decode()


def all_slots(pool):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(pool.borrow()) for _ in range(pool.count)]


def test_slots_share_out_the_cores_and_gpus(monkeypatch):
    monkeypatch.setattr(jobs, "usable_cores", lambda: list(range(8)))
    monkeypatch.setattr(jobs, "core_quota", lambda: 8)
    monkeypatch.setattr(jobs, "free_memory", lambda: 20e9)
    assert jobs.local_slots(99, None, 0, replay_bytes=7e9).count == 2
    monkeypatch.setattr(jobs, "nvidia_gpus", lambda: ["2", "5"])
    assert [s.cores for s in all_slots(jobs.local_slots(2, None, 0))] == [
        (0, 1, 2, 3),
        (4, 5, 6, 7),
    ]
    assert [s.cores for s in all_slots(jobs.local_slots(99, 3, 0))] == [(0, 1, 2), (3, 4, 5)]
    halves = [slot.environment() for slot in all_slots(jobs.local_slots(99, None, 0.5))]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in halves] == ["2", "5", "2", "5"]
    assert halves[0]["XLA_CLIENT_MEM_FRACTION"] == "0.375"
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.1")  # JAX refuses the two together
    assert "XLA_CLIENT_MEM_FRACTION" not in jobs.Slot(gpus=("2",)).environment()
    assert [slot.gpus for slot in all_slots(jobs.local_slots(99, None, 2))] == [("2", "5")]
    with pytest.raises(InputError, match="needs 4 GPUs, but there are 2"):
        jobs.local_slots(1, None, 4)
