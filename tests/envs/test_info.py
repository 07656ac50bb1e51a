import functools
import json
from pathlib import Path

import numpy as np
import pytest

import purerl
from purerl import InputError, Trainer, envs
from tests.counters import Counter
from tests.helpers import KEY, invoke, logs, play, tiny
from tests.tasks import Jobs, JobsInJax

JOBS = "tests.tasks:OwnJobs-v0"
SHORT = {"action_mask": True, "steps": 1200, "log_every": 100, "doctor": False}
EVERY = {"every": 200, "episodes": 20, "final_episodes": 20, "num_envs": 4}


@pytest.mark.parametrize(
    ("task", "loop"), [(Jobs, "pipelined"), (Jobs, "fused"), (JobsInJax(), "fused")]
)
def test_chosen_keys_reach_the_rollout_and_are_summed_over_an_episode(task, loop):
    env = envs.make(task, 2, action_mask=True, info={"work": "sum", "job": None})
    trainer = Trainer(purerl.A2C(widths=[], n_step=7), env, loop=loop)
    state, rollout = trainer.collect(trainer.init(KEY))
    valid, job = ~rollout.timesteps.last[:-1], rollout.timesteps.info["job"][1:]
    np.testing.assert_array_equal(job, np.eye(4)[rollout.action] * valid[..., None])
    _, metrics = trainer.step(state, 5)
    assert metrics["info_work"] == 1 + 2 + 3 + 4
    assert 0 <= metrics["success_rate"] <= 1
    assert "info_job" not in metrics


@pytest.mark.parametrize("loop", ["fused", "pipelined"])
def test_envpools_keys_as_an_episodes_last_value(loop):
    trainer = Trainer(
        purerl.A2C(widths=[]), envs.make("CartPole-v1", 2, info=["elapsed_step"]), loop=loop
    )
    _, metrics = trainer.step(trainer.init(KEY), 20)
    assert metrics["info_elapsed_step"] == metrics["return_mean"]


@pytest.mark.long
def test_a_loss_can_be_built_on_a_key():
    class Averse(purerl.A2C):
        def batch(self, state, rollout):
            work = rollout.timesteps.info["work"][1:].reshape(-1)
            return super().batch(state, rollout)._replace(target=work)

        def loss(self, params, state, batch):
            loss, metrics = super().loss(params, state, batch)
            return loss, metrics | {"work": batch.target.sum() / batch.valid.sum()}

    # So long a rollout is also traced beforehand, for the memory that it takes.
    env = envs.make(JobsInJax(), action_mask=True, info={"work": None})
    trainer = Trainer(Averse(widths=[], n_step=2_000), env)
    assert trainer.step(trainer.init(KEY))[1]["work"] == 2.5


@pytest.mark.parametrize("simulator", ["envpool", "ale"])
def test_ataris_lives(simulator):
    env = envs.make("Breakout-v5", simulator=simulator, info=["lives"])
    assert play(env, 1).info["lives"].tolist() == [[5], [5]]


def test_a_last_value_is_the_last_that_was_given():
    class Once(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"seen": 7} if self.count == 2 else {}

    steps = play(envs.make(Once, info=["seen"]), 7)
    assert steps.info["seen"][:, 0].tolist() == [0, 0, 7, 7, 7, 7, 0, 0]


def test_the_success_rate_is_logged_unasked_and_only_where_there_is_one():
    class EveryFourth(Counter):
        episodes = 0

        def step(self, action):
            *result, _ = super().step(action)
            self.episodes += result[2]
            return *result, {"is_success": True} if result[2] and self.episodes % 4 == 0 else {}

    run = tiny(
        EveryFourth,
        steps=1300,
        eval={"every": 1300, "episodes": 8, "final_episodes": 8, "num_envs": 2},
    )
    assert logs(run)[-1]["success_rate"] == pytest.approx(0.25, abs=0.02)
    assert logs(run)[-1]["eval_success_rate"] == run.summary["success_rate"] == 0.25
    plain = tiny(Counter)
    assert "success" not in json.dumps([plain.summary, logs(plain)])


def test_a_success_that_is_no_number_does_not_end_a_run():
    class Wordy(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": "maybe"}

    assert "success_rate" not in tiny(Wordy).summary


@pytest.mark.parametrize(
    ("env", "info", "message"),
    [
        (Jobs, {"wrok": "sum"}, "no 'wrok' in its info. Did you mean 'work'"),
        (JobsInJax(), ["wrok"], "Did you mean 'work'"),
        ("HalfCheetah-v4", ["x_velocty"], "x_velocity"),
        (Jobs, ["name"], "is no number"),
        (Jobs, {"job": "sum"}, r"shape \(4,\).*info.job=null"),
        (Jobs, {"work": "mean"}, "sum, last or null"),
    ],
)
def test_a_key_that_cannot_be_kept_is_named_before_training(env, info, message):
    with pytest.raises(InputError, match=message):
        tiny(
            env,
            info=info,
            action_mask=not isinstance(env, str),
            simulator="envpool" if isinstance(env, str) else "auto",
        )
    assert not Path("runs").exists()


@pytest.mark.long
def test_a_key_that_never_comes_is_null():
    run = tiny(functools.partial(Counter, 10**9), info=["cost"], max_episode_steps=6_000)
    assert run.summary["info_cost"] is None
    assert np.isnan(run.history["info_cost"]).all()


@pytest.mark.parametrize("how", ["last", "sum"])
def test_episodes_in_which_a_key_is_nan_are_left_out_of_its_mean(how):
    class Errand(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"minutes": 4.0 if self.calls % 2 else np.nan}

    run = tiny(functools.partial(Errand, 1), info={"minutes": how}, eval={"final_episodes": 30})
    assert run.summary["info_minutes"] == run.history["info_minutes"][-1] == 4


@pytest.mark.parametrize("by", ["eval_success_rate", "-eval_info_work", "-entropy"])
@pytest.mark.long
def test_the_best_checkpoint_goes_by_any_figure(by):
    run = tiny(JOBS, info=["work"], eval=EVERY | {"best_by": by}, **SHORT)
    name, sign = by.removeprefix("-"), -1 if by[0] == "-" else 1
    scores = [(sign * row[name], row["steps"]) for row in logs(run) if name in row]
    assert len({score for score, _ in scores}) > 1
    assert run.summary["checkpoint_steps"] == max(scores)[1]


@pytest.mark.long
def test_a_run_stops_at_any_figure_and_resumes_past_it():
    stop = {"at_most": {"info_work": 4}, "at_least": {"eval_success_rate": 2}}
    run = tiny(JOBS, info=["work"], eval=EVERY, stop=stop, out="run", **SHORT)
    # A mean over training's episodes counts once it spans a hundred.
    assert run.summary["stopped_by"] == "at_most"
    assert logs(run)[-2]["episodes"] < 100 <= logs(run)[-1]["episodes"]
    assert "eval_success_rate" in logs(run)[-1]
    later = {"stop.at_most": None, "eval.best_by": "-eval_info_work"}
    run = purerl.resume("run", progress=False, **later)
    assert run.summary["stopped_by"] == "steps"
    assert all(1 <= row["info_work"] <= 4 for row in logs(run))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stop.at_least.retrun_mean": 1}, "stop.at_least: .* Did you mean 'return_mean'"),
        ({"eval.best_by": "success_rate"}, "'success_rate' is not logged"),
        ({"eval.best_by": "eval_return_std"}, "needs evaluations"),
    ],
)
def test_a_figure_that_is_never_logged_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        tiny("purerl/CartPole-v1", **keys)


def test_a_success_rate_that_never_came_is_a_warning():
    with pytest.warns(UserWarning, match="never gave info"):
        tiny(Counter, stop={"at_least": {"success_rate": 0.5}})


@pytest.mark.long
def test_a_sweep_is_compared_and_tuned_by_any_figure():
    Path("bits.yaml").write_text(
        "{algorithm: dqn, env: purerl/BitFlip-v0, env_options: {bits: 3}, steps: 400,"
        " doctor: false, eval: {every: 200, final_episodes: 20},"
        " agent: {hindsight: true, widths: [8], warmup: 50, capacity: 400},"
        " search: {agent.gamma: {low: 0.5, high: 0.9}}}"
    )
    invoke("sweep", "bits.yaml", "agent.gamma=0.5,0.9", "--out", "out")
    rates = [purerl.load(f"out/agent.gamma={g}").summary["success_rate"] for g in (0.5, 0.9)]
    for by, unit, sign in (("success_rate", "success_rate", 1), ("-success_rate", "minus ", -1)):
        text = invoke("compare", "out", f"--by={by}")
        assert f"IQM of {unit}" in text
        assert all(f" {sign * rate:.2f}" in text for rate in rates)
    assert "IQM of minus loss" in purerl.compare("out", by="-loss")
    for command in (purerl.compare, functools.partial(purerl.tune, out="t")):
        with pytest.raises(InputError, match="Did you mean 'success_rate'"):
            command("out" if command is purerl.compare else "bits.yaml", by="succes_rate")
    text = invoke(
        "tune",
        "bits.yaml",
        *["--trials", "1", "--seeds", "1", "--confirm", "0", "--by", "success_rate"],
    )
    (trial,) = Path("runs/bits-tune/trials").glob("0,*")
    assert f"success_rate {purerl.load(trial).summary['success_rate']:.4g}" in text
