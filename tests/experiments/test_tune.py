from pathlib import Path

import optuna
import pytest

from purerl import InputError
from purerl.config import yaml_io
from purerl.config.resolve import resolve
from purerl.experiments import tune
from purerl.experiments.jobs import Machine
from purerl.store.folder import RunFolder
from tests.experiments.fake_runs import finish
from tests.helpers import invoke


@pytest.fixture
def config():
    Path("my.yaml").write_text(
        "algorithm: ppo\nenv: purerl/CartPole-v1\nsteps: 1000\n"
        "search:\n"
        "  agent.learning_rate: {low: 1e-5, high: 1e-1, log: true}\n"
        "  agent: {epochs: {low: 1, high: 4}, lam: {low: 0, high: 1}, widths: [[8], [8, 8]]}\n"
    )
    return "my.yaml"


@pytest.mark.long
def test_the_search_finds_a_peak_prunes_and_confirms_on_fresh_seeds(config, monkeypatch):
    """The runs are fakes, so that many trials are quick and the best rate is known."""

    def fake_finish(self, job, should_stop=lambda: False):
        folders = [RunFolder(path) for path in job.folders]
        if folders[0].root.name.startswith("10,") and not Path("cut").exists():
            Path("cut").touch()
            raise ZeroDivisionError
        rates = [folder.read_config()["agent"]["learning_rate"] for folder in folders]
        rates = [rate["start"] if isinstance(rate, dict) else rate for rate in rates]
        scores = [100 * min(rate / 1e-2, 1e-2 / rate) for rate in rates]
        for folder, score in zip(folders, scores, strict=True):
            folder.append_metrics({"steps": 500, "eval_return_mean": score / 2})
        for folder, score in () if should_stop() else zip(folders, scores, strict=True):
            finish(folder, score)
        return {}

    monkeypatch.setattr(Machine, "finish", fake_finish)
    monkeypatch.setattr("purerl.experiments.jobs.usable_cores", lambda: [0])
    with pytest.raises(ZeroDivisionError):  # cut off in trial 10, which the next command finishes
        invoke("tune", config, "--seeds", 2, "--out", "a ?% é")
    output = invoke("tune", config, "--trials", 25, "--seeds", 2, "--confirm", 5, "--out", "a ?% é")
    assert all(
        words in output
        for words in ("15 trials to go", "Trial 10 (", "pruned", "seeds 2 to 6", "better")
    )
    best = resolve("a ?% é/best.yaml", {}).agent
    assert 0 < best.lam < 1
    assert 4e-3 < best.learning_rate < 2.5e-2
    assert "search" not in yaml_io.read(Path("a ?% é/best.yaml"))
    study = optuna.load_study(
        study_name="purerl", storage=tune._sqlite_url(Path("a ?% é/study.db"))
    )
    assert (len(study.trials), study.best_params["agent.epochs"]) == (25, best.epochs)
    assert Path("a ?% é/study.db").exists()
    with pytest.raises(InputError, match="a search with other settings"):
        invoke("tune", config, "steps=2000", "--out", "a ?% é")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        (
            "{agent.gamma: {low: 0.9, high: 1.5}}",
            "reaches agent.gamma=1.5, but agent.gamma: should",
        ),
        ("{agent: {gamma: {low: 1, high: 0.5}}}", "search.agent.gamma.high: should be above"),
        ("{agent.gama: [0.9]}", "Did you mean 'gamma'"),
        ("{agent.gamma: 0.9}", "list of choices, or have low and high"),
        ("null", "nothing to tune"),
    ],
)
def test_a_bad_range_is_refused_before_anything_is_written(section, message):
    with pytest.raises(InputError, match=message):
        invoke("tune", "ppo", "env=purerl/CartPole-v1", f"search={section}")
    assert not Path("runs").exists()
