import contextlib
import json
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import chex
import numpy as np
import pytest

import purerl
from purerl.config import yaml_io
from purerl.store import checkpoints
from purerl.store.files import FORMAT
from purerl.store.folder import RunFolder
from tests.counters import Counter
from tests.helpers import command_line, contents, invoke, logs, small

COMMON = {
    "env": "purerl/CartPole-v1",
    "steps": 2048,
    "num_envs": 8,
    "log_every": 128,
    "eval": {"every": 512, "episodes": 2, "final_episodes": 2},
    "agent.widths": [8],
}
AGENTS = {
    "dqn": {"agent.prioritized": True, "agent.warmup": 100, "agent.capacity": 500},
    "ppo": {"agent.rollout_length": 8, "agent.epochs": 2, "agent.normalize_rewards": True},
    "a3c": {"agent.n_step": 8, "agent.workers": 2},
}


def train(algorithm="dqn", **keys):
    return purerl.train(algorithm, progress=False, **COMMON | AGENTS[algorithm] | keys)


def resume(path, **keys):
    return purerl.resume(path, progress=False, **keys)


def ctrl_c_at(steps):
    return lambda metrics: metrics["steps"] == steps and signal.raise_signal(signal.SIGINT)


def assert_same(run, unbroken):
    for which in ("latest", "best"):
        states = (purerl.load(each.path, checkpoint=which).state for each in (run, unbroken))
        chex.assert_trees_all_equal(*states)
    assert logs(run) == [pytest.approx(row, rel=1e-4, abs=1e-6) for row in logs(unbroken)]
    episodes = (each.history.episodes | {"seconds": 0} for each in (run, unbroken))
    chex.assert_trees_all_equal(*episodes)
    assert (np.diff(run.history.episodes["seconds"]) >= 0).all()
    assert run.summary["return_mean"] == unbroken.summary["return_mean"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(out=tmp_path_factory.mktemp("unbroken"), checkpoint={"every": 1024})


@pytest.fixture
def copy(unbroken):
    """A finished run, with checkpoints at 1,024 and 2,048 steps."""
    return shutil.copytree(unbroken.path, Path("copy"))


@pytest.mark.parametrize("algorithm", AGENTS)
@pytest.mark.long
def test_an_interrupted_run_ends_bit_for_bit_as_an_unbroken_one(algorithm):
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, out="run", callbacks=ctrl_c_at(640))
    summary = purerl.load("run").summary
    assert (summary["stopped_by"], summary["return_mean"]) == ("interrupt", None)
    assert_same(resume("run"), train(algorithm))


@pytest.mark.long
def test_a_run_outlives_sigterm_and_kills_within_and_between_saves(unbroken):
    Path("config.yaml").write_text(yaml_io.dump(unbroken.config))
    folder, often = RunFolder("run"), "checkpoint.every=256"
    draft = folder.checkpoints / "draft.tmp"

    def saved():
        return max((int(path.name[:10]) for path in checkpoints.paths(folder)), default=0)

    def end(number, when, *arguments):
        with subprocess.Popen(command_line(*arguments), stdout=subprocess.PIPE) as process:
            while process.poll() is None and not when():
                time.sleep(0.001)
            process.send_signal(number)
            output = process.communicate(timeout=100)[0].decode()
        assert process.returncode == -number
        return output

    start = "train", "config.yaml", often, "--out", "run"
    end(signal.SIGKILL, lambda: saved() and (draft / "loop").exists(), *start)
    assert draft.exists()
    output = end(signal.SIGTERM, lambda: saved() >= 768, "resume", "run")
    assert output.endswith(
        f"Interrupted at step {saved():,}, and saved. To go on: purerl resume run\n"
    )
    rows = len(folder.read_metrics())
    end(signal.SIGKILL, lambda: len(folder.read_metrics()) > rows, "resume", "run")
    assert_same(resume("run"), unbroken)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(copy, unbroken):
    frames = copy / "checkpoints/0000002048/replay/replay-frame.npy"
    frames.write_bytes(frames.read_bytes()[:-100])
    (copy / "summary.json").unlink()
    with (copy / "metrics.jsonl").open("a") as log:
        log.write('{"steps": 21')
    with pytest.warns(UserWarning, match="replay-frame.npy is cut short.*before, 0000001024"):
        assert_same(resume(copy), unbroken)
    assert (copy / "checkpoints/0000002048.damaged").is_dir()


def test_with_every_checkpoint_damaged_nothing_is_overwritten(copy):
    for meta in copy.glob("checkpoints/*/meta.json"):
        meta.write_text(meta.read_text()[:50])
    before = contents(copy)
    with pytest.raises(purerl.InputError, match=r"meta\.json is damaged.*No earlier checkpoint"):
        resume(copy, steps=3000)
    assert contents(copy) == before


def test_a_run_whose_checkpoints_were_deleted_is_not_started_over(copy):
    shutil.rmtree(copy / "checkpoints")
    before = contents(copy)
    with pytest.raises(purerl.InputError, match="checkpoints of copy are gone"):
        resume(copy, steps=3000)
    assert contents(copy) == before


def test_a_lost_replay_log_or_summary_is_a_warning(copy):
    for replay in copy.glob("checkpoints/*/replay"):
        shutil.rmtree(replay)
    with pytest.raises(purerl.InputError, match=r"checkpoint\.replay=false would do without"):
        resume(copy, steps=2100)
    (copy / "episodes.csv").unlink()
    (copy / "summary.json").write_text("")
    with pytest.warns(UserWarning, match=r"summary\.json is damaged"):
        assert not purerl.load(copy).summary
    with pytest.warns(UserWarning, match="starts empty|will have a gap") as caught:
        assert resume(copy, steps=2100, checkpoint={"replay": False}).summary["steps"] == 2112
    assert [each.category for each in caught].count(UserWarning) == 2


def test_the_last_state_is_scored_against_an_earlier_best_even_with_no_evaluations(copy):
    scores = resume(copy, steps=2560, eval={"every": 0}).history["eval_return_mean"]
    assert np.isfinite(scores[-4:]).tolist() == [False, False, False, True]


@pytest.mark.long
def test_where_the_replay_never_fits_the_parameters_are_saved_without_it():
    run = purerl.Run("dqn", progress=False, **COMMON | AGENTS["dqn"] | {"agent.capacity": 10**5})
    with room_for_files_of(10**6), pytest.raises(purerl.RunError, match="File too large"):
        run.fit(128)
    chex.assert_trees_all_equal(purerl.load(run.path).state, run.state)
    assert run.state.steps == 128


@pytest.mark.parametrize("file", ["run.json", "checkpoints/0000002048/meta.json"])
def test_a_newer_format_is_named_and_left_alone(copy, file):
    (copy / file).write_text(json.dumps({"format": FORMAT + 1}))
    before = contents(copy)
    for use in (purerl.load, lambda path: resume(path, steps=3000)):
        with pytest.raises(purerl.InputError, match=rf"has format {FORMAT + 1}.*Upgrade purerl"):
            use(copy)
    assert contents(copy) == before


@pytest.mark.long
def test_a_second_process_is_kept_out(copy):
    results = []

    def intrude(metrics):
        line = command_line("resume", copy)
        results.append(subprocess.run(line, capture_output=True, text=True))
        return True

    assert resume(copy, steps=3000, callbacks=intrude).summary["stopped_by"] == "callback"
    assert results[0].returncode == 2
    assert results[0].stderr.startswith("purerl: Another process is training in copy.")


@contextlib.contextmanager
def room_for_files_of(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.long
@pytest.mark.parametrize("fails", ["log", "checkpoint"])
def test_a_full_disk_is_a_message_and_the_run_can_go_on(copy, unbroken, fails):
    shutil.rmtree(copy / "checkpoints/0000002048")
    (copy / "summary.json").unlink()
    size = 3000 if fails == "log" else 8000
    with contextlib.ExitStack() as full, pytest.raises(purerl.RunError, match="File too large"):
        resume(copy, callbacks=lambda _: full.enter_context(room_for_files_of(size)))
    assert [path.name for path in (copy / "checkpoints").iterdir()] == ["0000001024"]
    assert_same(resume(copy), unbroken)


def test_steps_extends_a_finished_run_and_nothing_else_may_change_it(copy):
    before = contents(copy)
    assert "This run has finished" in invoke("resume", copy)
    with pytest.raises(purerl.InputError, match=r"agent\.gamma: was 0\.99.*init_from"):
        invoke("resume", copy, "steps=3000", "agent.gamma=0.5")
    with pytest.raises(purerl.InputError, match="steps: is a total, and the run has 2,048"):
        invoke("resume", copy, "steps=1000")
    assert contents(copy) == before
    assert "from step 2,048" in invoke("resume", copy, "steps=2560")
    history = purerl.load(copy).history
    assert history["steps"].tolist() == list(range(128, 2561, 128))
    assert history["epsilon"][-1] == history["epsilon"][-5] == pytest.approx(0.03)


@pytest.mark.long
def test_a_short_extension_learns_and_a_rate_that_has_run_out_is_refused(copy):
    spent = {"type": "linear", "start": 1e-3, "end": 0, "over": 100}
    with pytest.raises(purerl.InputError, match="learning_rate: has run out by step 2,048"):
        resume(copy, steps=2100, agent={"learning_rate": spent})
    run = resume(copy, steps=2100)
    assert run.history["learning_rate"][-1] > 0.3 * run.config["agent"]["learning_rate"]["start"]


@pytest.mark.long
def test_a_replay_that_was_not_saved_is_refilled_before_learning():
    run = train(steps=512, checkpoint={"replay": False})
    assert not list(run.path.glob("checkpoints/*/replay"))
    updates = resume(run.path, steps=768, log_every=64).history["updates"]
    assert np.diff(updates[-5:]).tolist() == [0, 7, 16, 16]  # one for 4 steps after 100


@pytest.mark.long
def test_a_simulator_outside_jax_starts_new_episodes_and_never_joins_two():
    run = small(Counter, steps=64, stop={"episodes": 8}, env_options={"length": 6})
    with pytest.raises(purerl.InputError, match="env: was the Python object Counter"):
        resume(run.path, steps=192)
    run = resume(run.path, steps=192, env=Counter)
    assert run.summary["stopped_by"] == "steps"
    assert set(run.history.episodes["return"]) == {6}
    replay = checkpoints.paths(RunFolder(run.path))[0] / "replay"
    count = np.load(replay / "replay-frame.npy")[:17, 0, 0]
    last = np.load(replay / "replay-last.npy")[:17, 0]
    discount = np.load(replay / "replay-discount.npy")[:17, 0]
    assert count[6:11].tolist() == [6, 0, 1, 0, 1]
    assert (last[8], discount[8]) == (True, 1)
