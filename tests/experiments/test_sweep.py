import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import chex
import pytest

import purerl
from purerl import InputError
from purerl.config import yaml_io
from purerl.experiments import grid
from purerl.experiments.sweep import create_folders, plan_jobs, plan_runs
from purerl.loops.batch import BatchTrainer
from purerl.run.loop import train_batch
from purerl.store import checkpoints
from purerl.store.folder import RunFolder
from tests.helpers import (
    KEY,
    SMALL,
    children_with,
    command,
    command_line,
    contents,
    free_port,
    invoke,
    logs,
)

IN_JAX = "env=purerl/CartPole-v1"


@pytest.fixture(autouse=True)
def _config(_own_folder_and_no_screen):
    small = {key: value for key, value in SMALL.items() if key != "progress"}
    Path("small.yaml").write_text(yaml_io.dump(small | {"algorithm": "dqn", "env": "CartPole-v1"}))


def planned(*arguments):
    return plan_runs("small.yaml", grid.points(grid.parse(arguments)), Path("out"))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ([IN_JAX, "seed=0..2", "agent.gamma=0.9,0.99"], [6]),
        ([IN_JAX, "seed=0..2", "agent.n_step=1,3"], [3, 3]),
        ([IN_JAX, "agent.warmup=10,20", "steps=1000,2000"], [1, 1, 1, 1]),
        (["seed=0..2"], [1, 1, 1]),
    ],
)
def test_only_runs_that_one_program_can_step_are_batched(arguments, sizes):
    assert [len(job.folders) for job in plan_jobs(planned(*arguments), Path("logs"))] == sizes


def test_a_wider_grid_finds_its_runs_again_and_other_settings_are_refused():
    create_folders(planned("seed=0,1", "agent.gamma=0.9"))
    names = [folder.path.name for folder in planned("seed=1,2", "agent.gamma=0.9,0.5")]
    assert names == [
        "seed=1",
        *(f"agent.gamma={g},seed={s}" for g, s in ((0.9, 2), (0.5, 1), (0.5, 2))),
    ]
    for other in ("agent.epsilon=0.1", "env_options.reward_threshold=1", "loop=pipelined"):
        with pytest.raises(InputError, match=f"holds a run with .* has {other}"):
            planned("seed=0", "agent.gamma=0.9", other)


@pytest.mark.long
def test_a_batch_gives_ordinary_runs_and_one_that_diverges_harms_no_other():
    wild = ["agent.optimizer=sgd", "agent.learning_rate=0.01,1e20", "agent.td_loss=squared"]
    create_folders(runs := planned(IN_JAX, "seed=0,1", *wild))
    first, second, *diverging = runs
    failures = train_batch(list(runs))
    assert list(failures) == diverging
    assert "NaN or infinite" in str(failures[diverging[0]])

    batched, alone = purerl.load(second.path), purerl.train(second.config, progress=False)
    chex.assert_trees_all_close(batched.state.params, alone.state.params, atol=1e-5)
    for ours, theirs in zip(logs(batched), logs(alone), strict=True):
        assert ours.keys() == theirs.keys()
        assert [v or 0 for v in ours.values()] == pytest.approx(
            [v or 0 for v in theirs.values()], 1e-3, 1e-5
        )
    assert logs(batched) != logs(purerl.load(first.path))
    assert batched.evaluate().items() <= batched.summary.items()
    longer = [purerl.resume(run.path, steps=3000, progress=False) for run in (batched, alone)]
    chex.assert_trees_all_close(*(run.state.params for run in longer), atol=1e-5)
    assert "Wrote" in invoke("report", first.path)


def test_a_batch_holds_its_loop_counts_once():
    env = purerl.envs.make("purerl/CartPole-v1", 2)
    trainers = [purerl.Trainer(purerl.DQN(widths=[], gamma=g, capacity=9), env) for g in (0.5, 1)]
    state = BatchTrainer(trainers, [trainer.init(KEY) for trainer in trainers])._state
    assert {x.shape for x in (state.train.steps, state.train.owed, state.replay.added)} == {()}
    assert state.train.episodes.shape == (2,)


@pytest.mark.long
def test_a_sweep_lists_its_failures_and_the_same_command_does_only_what_is_left(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("mine.py").write_text(
        "import os, purerl\n"
        "class Fragile(purerl.DQN):\n"
        "    def check(self, spec, num_envs):\n"
        "        if os.path.exists('broken'):\n"
        "            os.abort()\n"
    )
    Path("broken").touch()
    line = "sweep", "small.yaml", "algorithm=dqn,mine:Fragile", "--out", "out"
    result = command(*line)
    assert result.returncode == 1
    assert "1 of 2 runs failed" in result.stderr
    assert "algorithm=mine-Fragile: Its process ended with signal 6" in result.stderr
    finished = contents("out/algorithm=dqn")
    Path("broken").unlink()
    assert "1 of the 2 runs in out have finished already" in invoke(*line)
    assert contents("out/algorithm=dqn") == finished
    assert "algorithm=mine:Fragile" in invoke("compare", "out")
    with pytest.raises(InputError, match="holds a run with steps=2000, where this one has steps=9"):
        invoke(*line, "steps=9")


@pytest.mark.long
def test_every_run_finishes_exactly_once_though_a_dask_worker_is_killed():
    dask, address = Path(sys.executable).with_name("dask"), f"127.0.0.1:{free_port()}"
    quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [dask, "worker", address, *quiet, "--no-nanny", "--resources", "CPU=1"]
    variables = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(Path.cwd())}
    with contextlib.ExitStack() as stack:

        def start(line, **options):
            process = stack.enter_context(subprocess.Popen(line, env=variables, **options))
            stack.callback(process.kill)
            return process

        start([dask, "scheduler", *quiet, "--port", address.partition(":")[2]])
        victim, _ = start(worker), start(worker)
        settings = [
            "seed=0,1",
            IN_JAX,
            "checkpoint.every=500",
            "doctor=false",
            "--runs-per-batch",
            "1",
        ]
        line = command_line(
            "sweep", "small.yaml", *settings, "--scheduler", address, "--out", "out"
        )
        sweep = start(line, stdout=subprocess.PIPE, text=True)
        (job,) = wait_for(lambda: children_with("job", victim.pid))
        hit = RunFolder(job.cmdline()[-1])
        wait_for(lambda: checkpoints.paths(hit))
        job.send_signal(signal.SIGSTOP)  # as when its whole machine is lost
        victim.kill()
        job.kill()
        assert not hit.finished
        output = sweep.communicate(timeout=200)[0]
    assert (sweep.returncode, output.count(": return ")) == (0, 2)
    for seed in (0, 1):
        log = Path(f"out/logs/seed={seed}.log").read_text()
        assert log.count("fresh episodes") == 1
        assert (", from step" in log) == (hit.root.name == f"seed={seed}")
        steps = [row["steps"] for row in RunFolder(f"out/seed={seed}").read_metrics()]
        assert steps == sorted(set(steps))
        assert (len(steps), steps[-1]) == (32, 2048)
