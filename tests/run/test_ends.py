"""However a run ends or hangs, it says so, saves, and leaves no process behind."""

import os
import pty
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import chex
import psutil
import pytest
from hypothesis import given, settings, strategies

import purerl
from purerl import InputError, RunError
from purerl.envs.gymnasium import hangs
from purerl.loops import evaluation
from purerl.report import progress
from purerl.run import signals
from purerl.store import checkpoints
from purerl.store.folder import RunFolder
from tests.counters import Counter
from tests.helpers import KEY, command_line, play, tiny

HANGING = """
import ctypes, pathlib, time, gymnasium
from purerl.run import signals
from tests.counters import Counter

signals._SECONDS_TO_BREAK_OFF, signals._SECONDS_TO_KILL = 1, 3

class Hanging(Counter):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, action):
        if self.calls == 150:
            pathlib.Path("hanging").touch()
            while True:
                wait_for_the_robot(self.how)
        return super().step(action)

def wait_for_the_robot(how):
    mutex = ctypes.create_string_buffer(64)
    library = ctypes.PyDLL(None) if how == "gil" else ctypes.CDLL(None)
    time.sleep(99) if how == "sleep" else [library.pthread_mutex_lock(mutex) for _ in "12"]

gymnasium.register("Hanging-v0", Hanging)
"""
TINY = "agent.widths=[2]", "num_envs=2", "eval.every=0", "eval.final_episodes=1", "--out", "run"


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def saved_steps():
    return int(checkpoints.paths(RunFolder("run"))[0].name[:10])


@pytest.mark.long
@pytest.mark.parametrize(
    ("how", "keys", "number"),
    [
        ("sleep", "processes=0", signal.SIGTERM),
        ("sleep", "processes=0", signal.SIGINT),
        ("sleep", "loop=pipelined", signal.SIGTERM),
        ("c", "processes=0", signal.SIGTERM),
        ("gil", "processes=0", signal.SIGTERM),
        ("gil", "processes=2", signal.SIGTERM),
        ("gil", "processes=2", signal.SIGKILL),
    ],
)
def test_a_signal_ends_a_run_whose_environment_hangs(how, keys, number):
    Path("hangs.py").write_text(HANGING)
    line = "train", "a2c", "env=hangs:Hanging-v0", f"env_options.how={how}", keys, "log_every=50"
    line += ("checkpoint.every=200",)
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    with Path("errors").open("w") as errors:
        process = psutil.Popen(command_line(*line, *TINY), stderr=errors, env=os.environ | root)
    try:
        wait_until(Path("hanging").exists)
        children = process.children(recursive=True)
        process.send_signal(number)
        assert process.wait(30) in (-number, 128 + number, -signal.SIGKILL)
    finally:
        if process.poll() is None:
            process.kill()
    wait_until(lambda: not any(map(alive, children)), 10)
    if number != signal.SIGKILL:
        assert "wait_for_the_robot" in Path("errors").read_text()
        # A call that cannot be interrupted costs the steps since the last checkpoint.
        can_interrupt = how == "sleep" or keys == "processes=2"
        assert saved_steps() >= (250 if can_interrupt else 200)


def test_a_long_wait_is_a_warning_that_says_where(monkeypatch):
    class Slow(Counter):
        def step(self, action):
            time.sleep(1.5)
            return super().step(action)

    monkeypatch.setattr(hangs, "_PATIENCE_SECONDS", 0.2)
    with pytest.warns(UserWarning, match=r"(?s)Slow has been in step for.*time\.sleep\(1\.5\)"):
        play(purerl.envs.make(Slow), 1)


@pytest.mark.long
def test_an_endless_episode_is_named_and_its_evaluation_shows_progress(monkeypatch, capsys):
    class Endless(Counter):
        def step(self, action):
            time.sleep(0.01)
            return super().step(action)

    monkeypatch.setattr(evaluation, "_SUSPICIOUSLY_LONG", 50)
    monkeypatch.setattr("purerl.config.schema.LONGEST_EVALUATION_EPISODE", 220)
    for name in ("_SILENT_SECONDS", "_SECONDS_BETWEEN_LINES"):
        monkeypatch.setattr(progress, name, 0.1)
    with pytest.warns(UserWarning, match="no time limit.*Set max_episode_steps"):
        tiny(lambda: Endless(length=0), steps=10, progress=True)
    assert "steps and 0 episodes" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.parametrize("closed", ["pipe", "terminal"])
def test_a_run_trains_on_when_no_one_reads_it(closed):
    ours, theirs = os.pipe() if closed == "pipe" else pty.openpty()
    line = command_line("train", "a2c", "env=purerl/CartPole-v1", "steps=30000", *TINY[:2])
    process = subprocess.Popen([*line, "--out", "run"], stdout=theirs, stderr=theirs)
    os.close(theirs)
    wait_until(lambda: b"A2C" in os.read(ours, 999))
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    assert process.wait(90) == 0
    assert RunFolder("run").finished


@pytest.mark.long
def test_a_schedulers_signal_saves_first():
    line = command_line(
        "train", "a2c", "env=purerl/CartPole-v1", "steps=1e8", "log_every=99", *TINY
    )
    process = subprocess.Popen(line)
    wait_until(lambda: Path("run/metrics.jsonl").exists() and RunFolder("run").read_metrics())
    process.send_signal(signal.SIGUSR1)
    assert process.wait(60) == -signal.SIGUSR1
    assert saved_steps() == RunFolder("run").read_summary()["steps"] > 0


@pytest.mark.long
@pytest.mark.parametrize("loop", ["pipelined", "fused"])
def test_an_environment_that_exits_is_an_error_and_the_replay_is_saved(loop):
    class Quits(Counter):
        def step(self, action):
            return sys.exit() if self.calls == 95 else super().step(action)

    agent = {"widths": [2], "warmup": 10, "capacity": 500}
    with pytest.raises(RunError, match=r"called sys\.exit"):
        tiny(Quits, algorithm="dqn", agent=agent, steps=999, log_every=40, loop=loop, out="run")
    assert saved_steps() >= 160
    assert (checkpoints.paths(RunFolder("run"))[0] / "replay").is_dir()
    assert purerl.resume("run", env=Counter, steps=272, progress=False).summary["steps"] == 272


@pytest.mark.long
def test_ctrl_c_in_a_notebook_breaks_off_a_hang_and_the_run_goes_on(monkeypatch):
    hung = threading.Event()

    class Once(Counter):
        def step(self, action):
            if self.calls == 80 and not hung.is_set():
                hung.set()
                signal.raise_signal(signal.SIGINT)
                time.sleep(60)
            return super().step(action)

    monkeypatch.setattr(signals, "_SECONDS_TO_BREAK_OFF", 0.1)
    run = tiny(Once, purerl.Run, steps=320, log_every=50)
    with pytest.warns(UserWarning, match="has been in step"), pytest.raises(KeyboardInterrupt):
        run.fit()
    assert run.fit().summary["steps"] == 320


WAYS = {
    "ctrl-c": lambda: signal.raise_signal(signal.SIGINT),
    "exit": lambda: sys.exit(3),
    "error": lambda: 1 / 0,
}
RUN = {"steps": 320, "log_every": 32, "doctor": False}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return tiny("purerl/CartPole-v1", out=tmp_path_factory.mktemp("unbroken"), **RUN)


@pytest.mark.long
@settings(max_examples=6)
@given(
    strategies.dictionaries(
        strategies.sampled_from(range(32, 320, 32)),
        strategies.sampled_from(sorted(WAYS)),
        min_size=1,
        max_size=3,
    )
)
def test_any_interruptions_give_the_unbroken_run(unbroken, tmp_path_factory, stops):
    run = tiny("purerl/CartPole-v1", purerl.Run, out=tmp_path_factory.mktemp("run"), **RUN)

    def stop(row):
        if way := stops.pop(row["steps"], None):
            WAYS[way]()

    while stops:
        first = min(stops)
        with pytest.raises((KeyboardInterrupt, SystemExit, ZeroDivisionError)):
            run.fit(callbacks=stop)
        assert run.summary["stopped_by"] in ("interrupt", "error")
        saved = purerl.load(run.path, checkpoint="latest").state.steps
        assert first <= saved == run.summary["steps"]
    chex.assert_trees_all_equal(run.fit().state, unbroken.state)
    assert run.history["steps"].tolist() == unbroken.history["steps"].tolist()


@pytest.mark.parametrize(
    ("algorithm", "keys", "message"),
    [
        (
            "ppo",
            {"agent.rollout_length": 10**8, "steps": 10**9},
            r"needs [\d,.]+ GB.*GB free.*rollout_length",
        ),
        ("ppo", {"agent.rollout_length": 10**7}, r"one round takes.*agent\.rollout_length"),
        ("ppo", {"num_envs": 10**9}, "num_envs: is too large"),
        ("a2c", {"agent.n_step": 10**9}, r"agent\.n_step: is too large"),
        ("dqn", {"agent.batch_size": 2 * 10**9}, r"Lower agent\.batch_size"),
        ("dqn", {"agent.n_step": 2000, "agent.capacity": 1000}, r"agent\.n_step: 2,000 is more"),
        ("rainbow", {"agent.atoms": 10**8}, r"Lower agent\.atoms"),
    ],
)
def test_a_size_that_cannot_fit_is_refused_by_name(algorithm, keys, message, monkeypatch):
    monkeypatch.setattr("purerl.loops.checks.free_memory", lambda: 10**10)
    with pytest.raises(InputError, match=message):
        purerl.Run(algorithm, env="purerl/CartPole-v1", **{"num_envs": 4} | keys)
    assert not Path("runs").exists()


def test_a_spent_state_and_huge_rewards_are_named():
    class Rich(Counter):
        def step(self, action):
            return super().step(action)[0], 1e30, False, False, {}

    agent = purerl.DQN(widths=[], warmup=0, capacity=50, td_loss="squared", optimizer="sgd")
    trainer = purerl.Trainer(agent, purerl.envs.make(Rich, 4))
    later, _ = trainer.step(first := trainer.init(KEY), 20)
    with pytest.raises(InputError, match="Go on from the state that step returned"):
        trainer.step(first)
    with pytest.raises(RunError, match=r"The rewards of Rich reach 1e\+30"):
        trainer.check(later)


@pytest.mark.long
def test_a_disk_that_fills_during_a_save_gives_the_message_alone():
    line = command_line("train", "a2c", "env=purerl/CartPole-v1", "steps=9", "eval.every=0")
    limited = ["bash", "-c", 'ulimit -f 8; exec "$@"', "bash", *line]
    subprocess.run([sys.executable, "-c", "import matplotlib.font_manager"])  # it writes a cache
    own_cache = os.environ | {"JAX_COMPILATION_CACHE_DIR": "cache"}
    result = subprocess.run(limited, capture_output=True, text=True, env=own_cache)
    assert (result.returncode, result.stderr.splitlines()[:-1]) == (1, [])
    assert "File too large" in result.stderr


@pytest.mark.long
def test_a_signal_that_the_programs_own_new_handler_takes_ends_nothing(monkeypatch):
    monkeypatch.setattr(signals, "_SECONDS_TO_BREAK_OFF", 0.1)
    monkeypatch.setattr(signals, "_SECONDS_TO_KILL", 1.5)  # a failure kills this process
    with signals.deferred_signals() as interrupted:
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(3)
    assert not interrupted.is_set()
